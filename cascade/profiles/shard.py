"""One GPU's part of a model under tensor parallelism."""

from dataclasses import dataclass

from cascade.profiles.models import ModelShape

# NVFP4 keeps an 8-bit scale for every 16 values.
BYTES_PER_VALUE = {"nvfp4": 0.5 + 1 / 16, "fp8": 1.0, "bf16": 2.0}


@dataclass(frozen=True)
class Shard:
    model: ModelShape
    gpus: int
    weights: str
    kv_dtype: str

    @property
    def splits_evenly(self) -> bool:
        heads, kv_heads = self.model.heads, self.model.kv_heads
        return heads % self.gpus == 0 and (kv_heads % self.gpus == 0 or self.gpus % kv_heads == 0)

    @property
    def heads(self) -> int:
        return self.model.heads // self.gpus

    @property
    def kv_heads(self) -> int:
        """With more GPUs than KV heads, each GPU keeps a copy of one."""
        return max(1, self.model.kv_heads // self.gpus)

    @property
    def intermediate(self) -> float:
        return self.model.intermediate / self.gpus

    @property
    def layer_matrices(self) -> list[tuple[float, float]]:
        """Output and input widths of the QKV, attention output, MLP up and MLP down projections."""
        hidden, head_dim = self.model.hidden, self.model.head_dim
        return [
            ((self.heads + 2 * self.kv_heads) * head_dim, hidden),
            (hidden, self.heads * head_dim),
            (self.intermediate * (2 if self.model.gated_mlp else 1), hidden),
            (hidden, self.intermediate),
        ]

    @property
    def head_matrix(self) -> tuple[float, float]:
        return self.model.vocabulary / self.gpus, self.model.hidden

    @property
    def weight_bytes(self) -> float:
        """Embeddings and the output head are not quantized."""
        layer_values = sum(n * k for n, k in self.layer_matrices)
        head_values = self.head_matrix[0] * self.head_matrix[1] * (1 if self.model.tied_embeddings else 2)
        layer_bytes = layer_values * BYTES_PER_VALUE[self.weights]
        return self.model.layers * layer_bytes + head_values * BYTES_PER_VALUE["bf16"]

    @property
    def kv_bytes_per_token(self) -> float:
        return 2 * self.model.layers * self.kv_heads * self.model.head_dim * BYTES_PER_VALUE[self.kv_dtype]
