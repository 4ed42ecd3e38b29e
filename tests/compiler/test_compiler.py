import shutil
from pathlib import Path

import cascade
from cascade.compiler.jit import sources_digest


def test_an_edit_to_any_module_with_compiled_code_changes_the_cache_key(tmp_path):
    package = shutil.copytree(Path(cascade.__file__).parent, tmp_path / "cascade")
    compiled = [source for source in package.rglob("*.py") if "@compiled" in source.read_text()]
    digests = {sources_digest(package)}
    for source in compiled:
        source.write_text(source.read_text() + "# edited\n")
        digests.add(sources_digest(package))
    assert len(digests) == len(compiled) + 1 > 10
