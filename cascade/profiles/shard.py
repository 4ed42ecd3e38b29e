"""One GPU's part of a model."""

import math
from dataclasses import dataclass

from cascade.models.shape import (
    BYTES_PER_VALUE,
    Attention,
    Latent,
    Matrix,
    Memory,
    Mlp,
    Model,
    Precisions,
    Recurrent,
    values_of,
)


@dataclass(frozen=True)
class Shard:
    """Each attention rank has a whole copy of all but the routed experts, which are divided among all the GPUs."""

    model: Model
    precisions: Precisions
    kv_dtype: str
    tensor_parallel: int
    attention_dp: int = 1
    expert_parallel: int = 1
    draft_tokens: int = 0  # if above 0, the model has its draft layer among the others
    has_balanced_experts: bool = False

    @property
    def gpus(self) -> int:
        return self.tensor_parallel * self.attention_dp

    @property
    def splits_evenly(self) -> bool:
        return all(group.attention.splits(self.tensor_parallel) for group in self.model.groups)

    @property
    def head_matrix(self) -> Matrix:
        return self.model.vocabulary / self.tensor_parallel, self.model.hidden

    @property
    def weight_bytes(self) -> float:
        hidden, gpus, total = self.model.hidden, self.tensor_parallel, 0.0
        for layers, attention, mlp in self.model.groups:
            own_experts = math.ceil(mlp.experts / self.expert_parallel) * self.expert_parallel / self.gpus
            parts = (
                (values_of(attention.matrices(hidden, gpus)), self.precision_of(attention)),
                (values_of(mlp.matrices(hidden, gpus)), self.precision_of(mlp)),
                (mlp.experts * hidden, "bf16"),  # the router
                (own_experts * mlp.expert_values(hidden), self.precisions.experts),
            )
            total += layers * sum(values * BYTES_PER_VALUE[precision] for values, precision in parts if values)
        head_values = values_of([self.head_matrix]) * (1 if self.model.tied_embeddings else 2)
        return total + head_values * BYTES_PER_VALUE["bf16"]

    @property
    def rank_memory(self) -> Memory:
        """On all the GPUs of an attention rank, copies included."""
        return Memory(*(size * self.tensor_parallel for size in self.model.memory(self.kv_dtype, self.tensor_parallel)))

    @property
    def copies(self) -> int:
        """How many GPUs load what a lower tier keeps once. LMCache knows that only of MLA."""
        return self.tensor_parallel if isinstance(self.model.groups[0].attention, Latent) else 1

    def precision_of(self, part: Attention | Mlp) -> str:
        if isinstance(part, Mlp):
            return self.precisions.shared_experts if part.experts else self.precisions.mlp
        return self.precisions.recurrent if isinstance(part, Recurrent) else self.precisions.attention


def precisions_for(model: Model, weights: str) -> Precisions:
    """The checkpoint's own, or else those of a usual checkpoint that goes by this name."""
    if model.precisions and model.weights_name(model.precisions) == weights:
        return model.precisions
    if not model.has_experts or weights == "bf16":
        return Precisions(*[weights] * 5)
    return Precisions(*["fp8_block"] * 5) if weights == "fp8" else Precisions(*["bf16"] * 5)._replace(experts=weights)
