"""Running one notebook under papermill, on this same Python."""

import logging
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError

from cascade import storage
from cascade.errors import CascadeError, printable
from cascade.figures.pages import figure_page, write_index
from cascade.figures.plan import FIGURES, STUDIES, Task, notebooks_in


def execute(task: Task, save_to: Path) -> tuple[Any, str | None]:
    """The executed notebook, as far as it got, and what stopped it if anything did."""
    for name in ("papermill", "asyncio"):  # they log tracebacks for failures and Ctrl-C, which are reported in words
        logging.getLogger(name).setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory() as scratch:
        executed, problem = Path(scratch, "executed.ipynb"), None
        try:
            papermill.execute_notebook(
                task.notebook,
                executed,
                parameters={**task.parameters, "save_to": str(save_to)},
                kernel_name="python3",
                kernel_manager_class=_kernel_manager(Path(scratch)),
                progress_bar=False,
                stderr_file=sys.stderr,
                shutdown_kernel="immediate",
            )
        except papermill.PapermillExecutionError as error:
            problem = error.evalue if error.ename == "CascadeError" else f"{error.ename}: {error.evalue}"
        except DeadKernelError:
            problem = "The notebook's kernel died, perhaps for lack of memory."
        notebook = nbformat.read(executed, as_version=4)  # type: ignore[no-untyped-call]
    if problem is None and any(cell.metadata.papermill.status != "completed" for cell in notebook.cells):
        raise KeyboardInterrupt  # papermill swallows it
    return _for_readers(notebook), problem


def _kernel_manager(scratch: Path) -> type[AsyncKernelManager]:
    class OwnKernel(AsyncKernelManager):
        """Ignores installed kernels, which may belong to another environment, and on POSIX opens no port."""

        def __init__(self, **settings: Any) -> None:
            sockets = {"transport": "ipc", "ip": str(scratch / "kernel")} if os.name == "posix" else {}
            super().__init__(**settings, **sockets, kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))

    return OwnKernel


def _for_readers(notebook: Any) -> Any:
    """Progress bars and scratch folders mean nothing to a reader."""
    notebook.metadata.pop("papermill", None)
    for cell in notebook.cells:
        if "injected-parameters" in cell.metadata.get("tags", ()):
            cell.source = "\n".join(line for line in cell.source.splitlines() if not line.startswith("save_to"))
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    return notebook


def build(tasks: Sequence[Task], out: Path) -> dict[str, str]:
    """Returns what stopped each notebook that failed. An interrupted build keeps and indexes what it finished."""
    storage.check_writable(out)
    _check_is_ours(out)
    failures = {}
    try:
        for position, task in enumerate(tasks, start=1):
            print(f"[{position}/{len(tasks)}] {task.name}", file=sys.stderr, flush=True)
            if problem := _build_one(task, out):
                failures[task.name] = problem
                print(f"{task.name} failed: {printable(problem)}", file=sys.stderr)
    finally:
        write_index(out, list(notebooks_in([FIGURES, STUDIES, *(task.notebook.parent for task in tasks)])), failures)
    return failures


def _build_one(task: Task, out: Path) -> str | None:
    """In a scratch folder first, so that a failure leaves the figure's last report whole."""
    failed = out / f"{task.name}.failed.ipynb"
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        notebook, problem = execute(task, scratch)
        content = nbformat.writes(notebook).encode()  # type: ignore[no-untyped-call]
        if problem is not None:
            storage.write_atomically(failed, content)
            return problem
        (scratch / f"{task.name}.ipynb").write_bytes(content)
        (scratch / f"{task.name}.html").write_bytes(figure_page(notebook, scratch, task.name).encode())
        # The index lists a figure by its manifest, so one that is cut off halfway is left out, and not mixed.
        (out / f"{task.name}.json").unlink(missing_ok=True)
        for path in sorted(scratch.iterdir(), key=lambda path: path.suffix == ".json"):
            storage.write_atomically(out / path.name, path.read_bytes())
    failed.unlink(missing_ok=True)
    return None


def _check_is_ours(out: Path) -> None:
    if not (out / "scorecard.json").exists():
        for name in ("README.md", "index.html"):
            if (out / name).exists():
                raise CascadeError(
                    f"{out} has a {name} that is not a report's, and it would be lost. Choose another --out."
                )
