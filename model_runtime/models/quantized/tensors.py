"""A quantized checkpoint's tensors under the names and shapes that the plain checkpoint has."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from model_runtime.errors import StartError
from model_runtime.models.files import as_start_error
from model_runtime.models.quantized.packings import (
    codes_suffix,
    expected_tensors,
    input_order,
    matrix_shape,
    unpack,
)
from model_runtime.models.quantized.schemes import Scheme
from model_runtime.models.safetensors_source import SafetensorsSource
from slotwise_kernels.layers.quantized import Stored

_CODES = re.compile(r"(.+)(\.qweight|\.weight_packed|\.weight|_blocks)")
_SCALE = re.compile(r"(.+\.weight)_scale(_inv)?")
# Scales for activations and for the cache. Our kernels take those from the values themselves.
_CALIBRATION = re.compile(r"\.(input|output|activation|[qkv]|kv|prob)_(scale|zero_point)(_ub)?$")


class _Module(NamedTuple):
    scheme: Scheme
    tensors: dict[str, str]  # by suffix


class QuantizedTensors:
    """Implements `decoder_tensors.StoredTensors`. Each quantized module is checked against the schemes."""

    def __init__(self, files: SafetensorsSource, schemes: Sequence[Scheme]) -> None:
        self._files, self._schemes = files, schemes
        self._modules: dict[str, _Module] = {}
        self.shapes = {name: shape for name, shape in files.shapes.items() if not _CALIBRATION.search(name)}
        self.stored_bytes = 0
        for name, dtype in files.dtypes.items():
            if (found := _CODES.fullmatch(name)) and dtype not in files.FLOATS:
                self._add(*found.groups())
        for name in self.shapes:  # such weights would still lack their scale
            if (found := _SCALE.fullmatch(name)) and (dtype := files.dtypes.get(found[1], "")):
                raise StartError(f"the tensor {found[1]} is {dtype}, but has a scale, {name}")
        if not self._modules:
            raise StartError(f"quantization_config declares {schemes[0]}, but no tensor is stored so")
        plain = {name: shape for name, shape in self.shapes.items() if name not in self._modules}
        files.require_floats(plain)
        self.stored_bytes += 2 * sum(map(math.prod, plain.values()))

    def read(self, name: str, rows: slice | None = None) -> Stored:
        """Of a stack of experts, `rows` must select one, which comes as [outputs, inputs]."""
        if name not in self._modules:
            return self._files.read(name, rows)
        scheme, names = self._modules[name]
        tensors = {suffix: self._files.read(stored, rows) for suffix, stored in names.items()}
        with as_start_error(f"cannot read {name}"):
            return unpack(scheme, {suffix: each[0] if rows else each for suffix, each in tensors.items()})

    def read_slice(self, name: str, axis: int, span: slice) -> Stored | None:
        if name not in self._modules:
            return self._files.read_slice(name, axis, span)
        scheme, names = self._modules[name]
        size, unit = self.shapes[name][axis], math.lcm(8, (scheme.group if axis else scheme.rows) or 1)
        if size % unit or span.start % unit or span.stop % unit:  # it would split a word or a group
            return None
        stored_axis = 1 - axis if scheme.packing in ("gptq", "gptq_v2", "awq") else axis
        tensors = {}
        with as_start_error(f"cannot read {name}"):
            for suffix, stored in names.items():
                shape = self._files.shapes[stored]
                if len(shape) == 2 and (length := shape[stored_axis]) > 1:
                    own = slice(span.start * length // size, span.stop * length // size)
                    tensors[suffix] = self._files.read_slice(stored, stored_axis, own)
                elif not (axis and suffix.endswith("g_idx")):
                    tensors[suffix] = self._files.read(stored)
                elif input_order(self._files.read(stored), scheme.group or size) is not None:
                    return None
            return unpack(scheme, tensors)

    def _add(self, module: str, suffix: str) -> None:
        problems = []
        for scheme in self._schemes:
            if codes_suffix(scheme) == suffix:
                found = self._match(module, scheme)
                if isinstance(found, _Module):
                    return self._add_matched(module, found)
                problems.append(f"{found}, for the quantization_config's {scheme}")
        name = module + suffix
        unknown = (
            f"the tensor {name} is {self._files.dtypes[name]}, which quantization_config does not declare"
        )
        raise StartError(problems[0] if problems else unknown)

    def _add_matched(self, module: str, found: _Module) -> None:
        shape = matrix_shape(found.scheme, self._files.shapes[module + codes_suffix(found.scheme)])
        for stored in found.tensors.values():
            del self.shapes[stored]
        # gpt-oss's plain stacks are [experts, inputs, outputs].
        name, shape = (module, (shape[0], *shape[:0:-1])) if len(shape) == 3 else (f"{module}.weight", shape)
        self.shapes[name], self._modules[name] = shape, found
        self.stored_bytes += math.prod(shape) * (2 * found.scheme.bits + 1) // 16

    def _match(self, module: str, scheme: Scheme) -> _Module | str:
        """The module's tensors, or what is wrong with them."""
        files, codes_name = self._files, module + codes_suffix(scheme)
        codes, axes = files.shapes[codes_name], 4 if scheme.packing == "mxfp4" else 2
        if len(codes) != axes or 0 in codes:
            return f"the tensor {codes_name} is {list(codes)}, but should have {axes} axes"
        tensors = {}
        for suffix, (shape, dtypes, required) in expected_tensors(scheme, codes).items():
            # DeepSeek's name for the same factor
            name = f"{module}{suffix}_inv" if f"{module}{suffix}_inv" in files.shapes else module + suffix
            if name not in files.shapes:
                if required:
                    return f"the checkpoint lacks the tensor {name}"
                continue
            found = files.shapes[name]
            if (math.prod(found) != 1 if shape is None else found != shape) or files.dtypes[
                name
            ] not in dtypes:
                wanted = f"{' or '.join(dtypes)} {list(shape or [1])}"
                return f"the tensor {name} is {files.dtypes[name]} {list(found)}, but should be {wanted}"
            tensors[suffix] = name
        stated = files.read(tensors[".weight_shape"]).tolist() if ".weight_shape" in tensors else None
        if stated not in (None, list(matrix_shape(scheme, codes))):
            return f"the tensor {codes_name} is {list(codes)}, which does not hold a matrix of {stated}"
        return _Module(scheme, tensors)
