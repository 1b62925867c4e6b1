"""A file of `torch.export.save`, read without running any code from it.

`torch.export.load` unpickles parts of the file, evaluates its shape expressions and guards as
Python, and loads compiled libraries. So the graph's JSON is read here, and only listed operators
and plain arithmetic are called.
"""

import io
import json
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from selfhealing._internal.models.outside import Outside, in_batches_of
from selfhealing.api.errors import InputError, brief
from selfhealing.plugins.models.pt2_operators import operator_of, strided
from selfhealing.plugins.models.published import JOINED_P_VALUE, ModelFile, with_p_value_apart

_TYPES = {1: torch.uint8, 2: torch.int8, 3: torch.int16, 4: torch.int32, 5: torch.int64}
_TYPES |= {6: torch.float16, 7: torch.float32, 8: torch.float64, 12: torch.bool, 13: torch.bfloat16}
_TYPES |= {10: torch.complex64, 11: torch.complex128}
_FORMATS = {1: torch.contiguous_format, 2: torch.channels_last, 3: torch.channels_last_3d}
_ENUMERATIONS = {
    "ScalarType": "as_scalar_type",
    "MemoryFormat": "as_memory_format",
    "Layout": "as_layout",
}
_SEQUENCES = ("builtins.tuple", "builtins.list", "torch.fx.immutable_collections.immutable_list")


class PT2File(ModelFile):
    """A `name` that ends in `.pt2` is short for this plugin.

    `torch.export.load` can run code from a file: it unpickles objects, evaluates shape expressions
    and loads compiled libraries. So it isn't used. The graph's JSON is read directly, and only
    about 390 common ATen operators are called, which check their arguments. A file with pickled
    objects other than tensors, compiled code or any other operator is refused, with its name.
    Outputs keep the names that the model gave them.
    """

    def network(self) -> tuple[nn.Module, dict[str, Any]]:
        try:
            return Exported(*_read(self.path)), {}
        except pickle.UnpicklingError:
            cause = "it holds pickled objects other than tensors, and loading them could run code"
        except InputError as error:
            cause = str(error)
        except (
            OSError,
            zipfile.BadZipFile,
            LookupError,
            ValueError,
            TypeError,
            RuntimeError,
            AttributeError,
        ) as error:
            cause = f"it is no file of torch.export.save ({brief(error)})"
        raise InputError(f"cannot load {self.path}: {cause}")


class Exported(Outside):
    described, black_box = "a .pt2 file", False

    def __init__(self, program: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.graph, signature = program["graph"], program["signature"]
        _check(self.graph)
        self.inputs: list[str] = []
        self.stored: dict[str, str] = {}
        for ((kind, spec),) in (each.items() for each in signature["input_specs"]):
            if kind == "user_input":
                self.inputs.append(spec["arg"]["as_tensor"]["name"])
            elif kind != "constant_input":
                self.stored[spec["arg"]["name"]] = name = f"tensor_{len(self.stored)}"
                if (tensor := tensors[spec[f"{kind}_name"]]).layout != torch.strided:
                    raise InputError("it holds a sparse tensor, whose indices nothing checks")
                self.register_buffer(name, tensor.detach())
        self.outputs = [
            s["user_output"]["arg"] for s in signature["output_specs"] if "user_output" in s
        ]
        self.layout = json.loads(program["module_call_graph"][0]["signature"]["out_spec"])[1]
        self.fields = program.get("treespec_namedtuple_fields", {})
        stacks = (node["metadata"].get("nn_module_stack", "") for node in self.graph["nodes"])
        self.joined_p_value = not self.outputs[1:] and any(JOINED_P_VALUE in s for s in stacks)
        self._nested(self.layout, [None] * len(self.outputs))  # which refuses a damaged layout
        self.shape = [
            size.get("as_int") for size in self.graph["tensor_values"][self.inputs[0]]["sizes"]
        ]

    def forward(self, *inputs: Tensor, **named: Tensor) -> Any:
        given = [*inputs, *(named[name] for name in self.inputs[len(inputs) :] if name in named)]
        if len(given) != len(self.inputs):
            raise InputError(f"the file's model takes the inputs {', '.join(self.inputs)}")
        output = self._nested(self.layout, in_batches_of(self.shape, self._run, given))
        return with_p_value_apart(output) if self.joined_p_value else output

    def _nested(self, layout: Mapping[str, Any], outputs: list[Any]) -> Any:
        """Take the first of `outputs` off the list, and put them in tuples and dicts.

        An output of a class of its own becomes a dict, since to import that class is to run code.
        """
        if layout["type"] is None:
            return outputs.pop(0)
        parts = [self._nested(child, outputs) for child in layout["children_spec"]]
        names = None if layout["type"] in _SEQUENCES else self._names(layout)
        if isinstance(names, list) and len(names) == len(parts):
            return dict(zip(map(str, names), parts, strict=True))
        return tuple(parts)

    def _names(self, layout: Mapping[str, Any]) -> Any:
        context = layout["context"]
        if layout["type"] == "collections.namedtuple":
            return self.fields.get(context, {}).get("field_names")
        if isinstance(context, Mapping):  # a defaultdict's
            return context.get("dict_context")
        with suppress(TypeError, ValueError):  # a class may write its context in any way
            names = json.loads(context)
            # A dataclass lists its filled fields, and then its empty ones.
            return names[0] if names and isinstance(names[0], list) else names
        return None

    def _run(self, given: list[Tensor]) -> list[Any]:
        values = {name: self.get_buffer(buffer) for name, buffer in self.stored.items()}
        values |= zip(self.inputs, given, strict=True)
        return _Pass(values, given[0].device).through(self.graph, self.outputs)


class _Pass:
    def __init__(self, values: dict[str, Any], device: torch.device) -> None:
        self.values, self.device = values, device

    def through(self, graph: Mapping[str, Any], outputs: list[Any]) -> list[Any]:
        for node in graph["nodes"]:
            run = operator_of(node["target"])
            given = [(each["name"], self.value(each["arg"])) for each in node["inputs"]]
            order = (
                [a.name for a in run._schema.arguments if not a.kwarg_only]
                if hasattr(run, "_schema")
                else [name for name, _ in given]
            )
            count = sum(name == own for (name, _), own in zip(given, order, strict=False))
            result = run(*(value for _, value in given[:count]), **dict(given[count:]))
            wanted = node["outputs"]
            if len(wanted) == 1 and isinstance(result, list | tuple):
                wanted = [{"as_tensor": each} for each in wanted[0].get("as_tensors", ())] or wanted
            results = result if isinstance(result, list | tuple) else [result]
            self.values.update(zip(map(_name, wanted), results, strict=False))
        return [self.value(each) for each in outputs]

    def value(self, argument: Mapping[str, Any]) -> Any:
        ((kind, given),) = argument.items()
        if kind == "as_graph":
            names, graph = [*map(_name, given["graph"]["inputs"])], given["graph"]
            return lambda *inputs: _Pass(
                dict(zip(names, inputs, strict=True)), self.device
            ).through(graph, graph["outputs"])
        if kind in ("as_tensor", "as_name"):
            return self.values[given["name"] if kind == "as_tensor" else given]
        if kind == "as_tensors":
            return [self.values[each["name"]] for each in given]
        if kind.startswith(("as_sym_", "as_optional_")):
            return [*map(self.value, given)] if isinstance(given, list) else self.value(given)
        if kind in ("as_float", "as_floats"):  # infinity is written as a string
            return [*map(float, given)] if isinstance(given, list) else float(given)
        fixed = {"as_none": None, "as_device": self.device, "as_layout": torch.strided}
        if kind == "as_memory_format":
            return _FORMATS.get(given, torch.preserve_format)
        return _TYPES[given] if kind == "as_scalar_type" else fixed.get(kind, given)


def _name(argument: Mapping[str, Any]) -> str:
    (given,) = argument.values()
    return str(given.get("name", given.get("as_name"))) if isinstance(given, dict) else ""


def _check(graph: Mapping[str, Any]) -> None:
    for node in graph["nodes"]:
        schema = getattr(operator_of(node["target"]), "_schema", None)
        types = {each.name: str(each.real_type) for each in schema.arguments} if schema else {}
        for each in node["inputs"]:
            # torch takes a bare number for one of these, and doesn't check that it has a meaning.
            enumerated = any(name in types.get(each["name"], "") for name in _ENUMERATIONS)
            if enumerated and not each["arg"].keys() <= {*_ENUMERATIONS.values(), "as_none"}:
                raise InputError(f"it gives {node['target']} no valid {each['name']}")
            if "as_graph" in each["arg"]:
                _check(each["arg"]["as_graph"]["graph"])


def _read(path: Path) -> tuple[Any, dict[str, Tensor]]:
    with zipfile.ZipFile(path) as archive:
        if any("aotinductor" in name for name in archive.namelist()):
            raise InputError("it holds compiled code: save it with torch.export.save")
        graphs = [
            n
            for n in archive.namelist()
            if n.endswith(".json") and ("/models/" in n or "exported_program" in n)
        ]
        if len(graphs) != 1:
            raise ValueError(f"it holds {len(graphs)} graphs")
        return json.loads(archive.read(graphs[0]))["graph_module"], dict(_tensors(archive))


def _tensors(archive: zipfile.ZipFile) -> Iterator[tuple[str, Tensor]]:
    """In files from before torch 2.9 they are state dicts, and in later ones raw bytes."""
    for name in archive.namelist():
        if name.endswith(".pt") and (content := archive.read(name)):
            # Example inputs aren't used, but a file that hides code in them is refused too.
            state = torch.load(io.BytesIO(content), "cpu", weights_only=True)
            yield from state.items() if "_inputs" not in name else ()
        elif name.endswith(("weights_config.json", "constants_config.json")):
            for key, entry in json.loads(archive.read(name))["config"].items():
                if entry["use_pickle"]:
                    raise pickle.UnpicklingError
                raw, meta = (
                    archive.read(f"{name.rpartition('/')[0]}/{entry['path_name']}"),
                    entry["tensor_meta"],
                )
                flat = torch.tensor([], dtype=_TYPES[meta["dtype"]])
                flat = torch.frombuffer(bytearray(raw), dtype=flat.dtype) if raw else flat
                sizes, strides = (
                    [n["as_int"] for n in meta[part]] for part in ("sizes", "strides")
                )
                yield key, strided(flat, sizes, strides, meta["storage_offset"]["as_int"])
