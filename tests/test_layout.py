import ast
import re

from tests.support.machine import ROOT

#: Each may import only those after it.
LAYERS = """__main__ cli status schedule api forget inspection deliver render rollup output
job selection otlp trace store normalize recorder teams sources formats privacy
model agents runtime config keys errors __init__"""
SOURCES = {
    path.relative_to(ROOT / "replay").with_suffix(""): path.read_text()
    for path in (ROOT / "replay").rglob("*.py")
}


def layers_imported_by(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("replay"):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (name.split(".")[1].replace("__version__", "__init__") for name in names)


def with_pattern(pattern):
    return {str(module) for module, source in SOURCES.items() if re.search(pattern, source)}


def test_imports_run_downward():
    order = LAYERS.split()
    upward = [
        (str(module), layer)
        for module, source in SOURCES.items()
        for layer in layers_imported_by(source)
        if order.index(layer) < order.index(module.parts[0])
    ]
    assert upward == []


def test_config_alone_reads_the_environment():
    reading = r"os\.environ(?!\.setdefault|\[\S+\] =)|getenv\(|expanduser|Path\.home|gettempdir"
    assert with_pattern(f"{reading}|shutil.which|environ_proxies") == {"config"}


def test_the_catalog_has_all_of_the_stores_sql():
    queried = with_pattern(r"\b(SELECT|INSERT|UPDATE|DELETE|PRAGMA) ")
    assert {module for module in queried if module.startswith("store")} == {"store/catalog"}


def test_a_backend_is_named_in_its_own_file_and_one_list():
    for name in ("phoenix", "mlflow", "langfuse"):
        assert with_pattern(rf"\b{name}\b") <= {
            f"deliver/backends/{name}",
            "deliver/backends/__init__",
        }
    own = {"deliver/backends/futureagi", "deliver/backends/__init__"}
    assert with_pattern(r"(?i)future_?agi(?!-otlp)") == own
