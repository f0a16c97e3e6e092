"""A digest of the code and the constants that define a user's model.

It detects an edit that leaves the layer types and the parameter shapes unchanged.
"""

import ast
import hashlib
import inspect
import sys
import sysconfig
import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor, nn

from flatstep.engine.rng_state import preserve_rng_state, seed_global_rngs

_BASE_ATTRIBUTES = vars(nn.Module()).keys()
_MAX_OPTION_DEPTH = 4
_LIBRARY_DIRECTORIES = [
    *(Path(sysconfig.get_path(name)) for name in ("stdlib", "platstdlib", "purelib", "platlib")),
    Path(torch.__file__).parents[1],
    Path(__file__).parents[2],  # flatstep itself
]


def compute_definition_digest(module_name: str, build_model: Callable[[], nn.Module]) -> str:
    """Hash the factory's source, the layers' options, and the tensors that are not random.

    Args:
        module_name: The module of the factory. The local modules that it imports are included.
        build_model: Calls the factory.
    """

    def build_with_seed(seed: int) -> nn.Module:
        with preserve_rng_state():
            seed_global_rngs(seed)
            return build_model()

    first, second = map(build_with_seed, range(2))
    digest = hashlib.sha256()
    for tree in _iter_syntax_trees(sys.modules[module_name], set()):
        digest.update(ast.unparse(_remove_docstrings(tree)).encode())
    for layer, other_layer in zip(first.modules(), second.modules(), strict=False):
        options = sorted(_get_options(layer) & _get_options(other_layer))  # some may be random
        digest.update(ascii(options).encode())
    digest.update(bytes(param.requires_grad for param in first.parameters()))
    # A tensor that is independent of the seed is a constant, or was loaded from a file.
    for tensor, other in zip(*map(_get_dense_tensors, (first, second)), strict=False):
        if torch.equal(tensor, other):
            digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _iter_syntax_trees(module: ModuleType, visited: set[str]) -> Iterator[ast.Module]:
    """Yield the source of `module` and, recursively, of the local modules that it imports."""
    visited.add(module.__name__)
    # A script also contains the settings of its runs, which do not define the model.
    members = [v for v in vars(module).values() if inspect.getmodule(v) is module and callable(v)]
    is_script = module.__name__ == "__main__"
    imported = [inspect.getmodule(v) for v in vars(module).values()] if is_script else []
    for member in members if is_script else [module]:
        with suppress(OSError, TypeError):  # there is no source
            yield (tree := _parse_source(member))
            imported += map(sys.modules.get, _iter_imported_names(tree, module))
    for other in imported:
        if other and other.__name__ not in visited and _is_local(other):
            yield from _iter_syntax_trees(other, visited)


def _parse_source(member: object) -> ast.Module:
    if isinstance(member, ModuleType):
        # Python runs the imported code until a reload, which replaces the spec, even after an edit.
        source: bytes = Path(inspect.getsourcefile(member) or "").read_bytes()
        source = vars(member.__spec__ or member).setdefault("_flatstep_source", source)
    else:
        source = textwrap.dedent(inspect.getsource(member)).encode()  # type: ignore[arg-type]
    return ast.parse(source)


def _iter_imported_names(tree: ast.Module, module: ModuleType) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # a relative import outside a package
                parent = resolve_name("." * node.level + (node.module or ""), module.__package__)
                yield from (parent, *(f"{parent}.{alias.name}" for alias in node.names))


def _is_local(module: ModuleType) -> bool:
    file = getattr(module, "__file__", None)
    return file is not None and not any(map(Path(file).is_relative_to, _LIBRARY_DIRECTORIES))


def _remove_docstrings(tree: ast.Module) -> ast.Module:
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(
            node
        ):
            del node.body[0]
    return tree


def _get_options(layer: nn.Module) -> set[str]:
    attributes = {k: v for k, v in vars(layer).items() if k not in _BASE_ATTRIBUTES}
    return set(_iter_constants("", attributes, _MAX_OPTION_DEPTH))


def _iter_constants(path: str, value: object, depth: int) -> Iterator[str]:
    """Yield ``path=value`` for each number and string in containers and configuration objects."""
    if isinstance(value, int | float | str):
        yield f"{path}={value!a}"
    elif depth and not (callable(value) or isinstance(value, Tensor | ModuleType)):
        members = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        items = enumerate(value) if isinstance(value, tuple | list) else members.items()
        for key, item in items:
            yield from _iter_constants(f"{path}/{key}", item, depth - 1)


def _get_dense_tensors(model: nn.Module) -> list[Tensor]:
    tensors = [*model.parameters(), *model.buffers()]
    return [
        t.detach() for t in tensors if t.layout is torch.strided and not nn.parameter.is_lazy(t)
    ]
