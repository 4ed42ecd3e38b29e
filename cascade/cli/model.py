"""`cascade model`."""

import json
from typing import Annotated, Any, get_args

import typer

from cascade import catalog
from cascade.errors import printable, unknown_name
from cascade.fields import KvDtype
from cascade.models.shape import BYTES_PER_VALUE, LayerGroup, Model
from cascade.models.sources import load_model
from cascade.profiles.shard import Shard, precisions_for


def show(
    name: Annotated[str, typer.Argument(metavar="MODEL", help="A name, a Hugging Face id, or a config.json.")],
    kv_dtype: Annotated[
        str | None, typer.Option(help="The KV cache's precision: fp8 or bf16. By default, the checkpoint's.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as a JSON object.")] = False,
) -> None:
    """Print a model's layers, its parameters, and the KV cache that it keeps."""
    if kv_dtype not in (None, *get_args(KvDtype)):
        raise unknown_name("kv_dtype", kv_dtype, get_args(KvDtype))
    model = load_model(name)
    kv_dtype, weights = kv_dtype or model.kv_dtype, model.weights_name(model.precisions) if model.precisions else "bf16"
    memory = model.memory(kv_dtype)
    figures = {
        "model": name,
        "parameters": model.parameters,
        "active_parameters": model.active_parameters,
        "weights": weights,
        "weight_bytes": _weight_bytes(model, weights),
        "kv_dtype": kv_dtype,
        "kv_bytes_per_token": round(memory.per_token),
        "state_bytes_per_sequence": round(memory.per_window_token * model.window_tokens + memory.recurrent),
        "max_model_len": model.longest_tokens,
        "layers": [_described(group) for group in model.groups],
    }
    print(json.dumps(figures, indent=2) if as_json else "\n".join(map(printable, _lines(figures))))


def list_() -> None:
    """Print the models that work without a network. Any other Hugging Face id is looked up on the Hub."""
    print("\n".join([*catalog.model_names(), *catalog.model_ids()]))


def _weight_bytes(model: Model, weights: str) -> int | None:
    precisions = precisions_for(model, weights)
    is_known = set(precisions) <= BYTES_PER_VALUE.keys()
    return round(Shard(model, precisions, model.kv_dtype, 1).weight_bytes) if is_known else None


def _described(group: LayerGroup) -> dict[str, Any]:
    mlp = group.mlp
    routed = f"{mlp.chosen} of {mlp.experts} experts{', and shared ones' * bool(mlp.width)}"
    return {"count": group.layers, "attention": group.attention.label, "mlp": routed if mlp.experts else "dense MLP"}


def _lines(figures: dict[str, Any]) -> list[str]:
    size = f", {figures['weight_bytes'] / 1e9:,.1f} GB" if figures["weight_bytes"] else ""
    rows = [
        ("Parameters", f"{figures['parameters'] / 1e9:,.2f} billion"),
        ("  active for a token", f"{figures['active_parameters'] / 1e9:,.2f} billion"),
        ("Weights", f"{figures['weights']}{size}"),
        ("KV for each token", f"{figures['kv_bytes_per_token']:,} bytes in {figures['kv_dtype']}"),
        ("State for each sequence", f"{figures['state_bytes_per_sequence']:,} bytes"),
        ("Longest context", f"{figures['max_model_len']:,} tokens" if figures["max_model_len"] else "not stated"),
        *((f"{group['count']} layers", f"{group['attention']}; {group['mlp']}") for group in figures["layers"]),
    ]
    return [
        figures["model"],
        *(f"{label:<26}{value}" for label, value in rows),
        "Norms, biases, draft layers and a vision tower are not counted. KV and state are one copy.",
    ]
