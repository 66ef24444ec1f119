import ast
import inspect
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import gaittorch

PACKAGE = Path(gaittorch.__file__).parent
# Each package imports only from those before it, so no two packages form a cycle.
LAYERS = """
    errors defaults utils ops transforms walks video features io views gallery retrieval models
    nn functional datasets synthetic reports evaluation training sweeps recognition cli
    __init__ __main__
""".split()  # noqa: SIM905
SUBPACKAGES = ["datasets", "functional", "nn", "retrieval", "synthetic", "video", "views"]


def get_module_name(path):
    parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


TREES = {get_module_name(path): ast.parse(path.read_bytes()) for path in PACKAGE.rglob("*.py")}


def find_imports(tree):
    """Yield `(module, imported name)` for each import from gaittorch, at any depth."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("gaittorch"):
            for alias in node.names:
                full_name = f"{node.module}.{alias.name}"
                yield full_name if full_name in TREES else node.module, alias.name
        elif isinstance(node, ast.Import):
            yield from ((x.name, "") for x in node.names if x.name.startswith("gaittorch."))


def get_layer(module):
    return LAYERS.index(module.split(".")[1] if "." in module else "__init__")


def test_modules_import_only_from_their_own_or_lower_layers():
    upward_imports = [
        (module, imported)
        for module, tree in TREES.items()
        for imported, _ in find_imports(tree)
        if get_layer(imported) > get_layer(module)
    ]
    assert upward_imports == []


def test_imports_have_no_cycle_including_lazy_ones():
    graph = {name: {module for module, _ in find_imports(tree)} for name, tree in TREES.items()}
    assert len([*TopologicalSorter(graph).static_order()]) == len(TREES)


def find_defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield getattr(node, "attr", None) or getattr(node, "id", None)


def test_modules_use_no_foreign_private_names():
    defined = {name: set(find_defined_names(tree)) for name, tree in TREES.items()}
    all_defined, violations = set().union(*defined.values()), []
    for module, tree in TREES.items():
        attributes = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
        foreign = (attributes & all_defined) - defined[module] | {
            name for _, name in find_imports(tree)
        }
        violations += [(module, name) for name in foreign if re.match("_[^_]", name)]
    assert violations == []


@pytest.mark.parametrize("name", gaittorch.__all__)
def test_public_name_has_its_own_docstring(name):
    """Read the source, since `__doc__` may be inherited, or generated for a dataclass."""
    definition = getattr(gaittorch, name)
    *_overloads, node = (
        n for n in TREES[definition.__module__].body if vars(n).get("name") == name
    )
    docstring = ast.get_docstring(node) or ""
    assert re.fullmatch(r"\S+( \S+){2,}", docstring.partition("\n")[0])
    if isinstance(node, ast.FunctionDef):
        sections = re.findall(r"^Args:\n((?: +.*\n?)+)", docstring, re.MULTILINE)
        entries = re.findall(r"^    (\S[^:]*):", "".join(sections), re.MULTILINE)
        documented = set(re.findall(r"\w+", " ".join(entries)))
        assert documented <= inspect.signature(definition).parameters.keys()


def test_type_checkers_see_the_public_objects():
    [block] = [
        node
        for node in TREES["gaittorch"].body
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    ]
    namespace = {}
    exec(compile(ast.Module(block.body, []), "gaittorch/__init__.py", "exec"), namespace)
    # Only `import x as x` re-exports a name, where `__all__` is computed.
    exported = {
        node.name: namespace[node.name]
        for node in ast.walk(block)
        if isinstance(node, ast.alias) and node.asname == node.name
    }
    public_names = [*gaittorch.__all__, *(x for x in SUBPACKAGES if f"gaittorch.{x}" in TREES)]
    assert exported == {name: getattr(gaittorch, name) for name in public_names}


@pytest.mark.parametrize("name", [x for x in SUBPACKAGES if f"gaittorch.{x}" in TREES])
def test_subpackage_is_imported_on_attribute_access(name):
    # `getattr` would find the attribute that an earlier import has set.
    assert gaittorch.__getattr__(name).__name__ == f"gaittorch.{name}"
    assert name in dir(gaittorch)


def test_unknown_attribute_raises():
    with pytest.raises(AttributeError, match="no attribute 'evalute'"):
        _ = gaittorch.evalute
