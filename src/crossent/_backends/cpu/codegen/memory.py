"""Vector loads and stores for every storage dtype and stride."""

from collections.abc import Callable, Sequence

from llvmlite import ir

from crossent._backends.cpu.codegen import half_precision
from crossent._backends.cpu.codegen.ir import (
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    POINTER,
    ValueLike,
    VectorBuilder,
    VectorValue,
    get_bit_width,
    is_float,
)
from crossent._backends.cpu.spec import Access
from crossent._backends.cpu.target import CACHE_LINE_BYTES

_LLVM_TYPES = {"float64": F64, "float32": F32, "float16": I16, "bfloat16": I16, "bool": I8} | {
    f"{prefix}int{dtype.width}": dtype for prefix in ("", "u") for dtype in (I8, I16, I32, I64)
}
_UNALIGNED = I32(1)


def get_item_size(storage_dtype: str) -> int:
    return get_bit_width(_LLVM_TYPES[storage_dtype]) // 8


def get_dtype_name(dtype: ir.Type) -> str:
    return ("float" if is_float(dtype) else "int") + str(get_bit_width(dtype))


class Pointer:
    """A typed address. Loads widen numbers to at least 32 bits, and stores convert them back."""

    def __init__(self, builder: VectorBuilder, address: ir.Value, storage_dtype: str) -> None:
        self.builder, self.address, self.storage_dtype = builder, address, storage_dtype
        self.llvm_type, self.item_size = _LLVM_TYPES[storage_dtype], get_item_size(storage_dtype)

    @classmethod
    def allocate_stack(cls, builder: VectorBuilder, dtype: ir.Type, count: int) -> "Pointer":
        address = builder.allocate_stack(dtype, count)
        address.align, address.type = CACHE_LINE_BYTES, POINTER
        return cls(builder, address, get_dtype_name(dtype))

    @classmethod
    def from_integer(cls, address: VectorValue, storage_dtype: str) -> "Pointer":
        builder = address.builder
        return cls(builder, builder.llvm.inttoptr(address.value, POINTER), storage_dtype)

    def to_integer(self) -> VectorValue:
        return VectorValue(self.builder, self.builder.llvm.ptrtoint(self.address, I64))

    def with_dtype(self, storage_dtype: str) -> "Pointer":
        return Pointer(self.builder, self.address, storage_dtype)

    def with_integer_dtype(self) -> "Pointer":
        """Return a pointer to integers of the same size, to copy elements without conversion."""
        return self.with_dtype(f"int{8 * self.item_size}")

    def select_if(self, condition: VectorValue, if_false: "Pointer") -> "Pointer":
        """Emit `self if condition else if_false`."""
        address = self.builder.llvm.select(condition.value, self.address, if_false.address)
        return Pointer(self.builder, address, self.storage_dtype)

    def offset_by_bytes(self, byte_count: ValueLike) -> "Pointer":
        offset = self.builder.cast(byte_count, I64, vector=False).value
        address = self.builder.llvm.gep(self.address, [offset], source_etype=I8)
        address.type = POINTER
        return Pointer(self.builder, address, self.storage_dtype)

    def offset_by(self, element_count: ValueLike) -> "Pointer":
        return self.offset_by_bytes(element_count * self.item_size)

    def load_scalar(self) -> VectorValue:
        return self._decode(self.builder.llvm.load(self.address, typ=self.llvm_type, align=1))

    def store_scalar(self, scalar: VectorValue) -> None:
        self.builder.llvm.store(self._encode(scalar), self.address, align=1)

    def load_broadcast(self) -> VectorValue:
        """Load one element into all lanes."""
        scalar = self.load_scalar()
        return self.builder.cast(scalar, scalar.dtype)

    def load(self, mask: VectorValue | None = None) -> VectorValue:
        """Load contiguous elements. Lanes where `mask` is false are 0 and access no memory."""
        builder, vector_type = self.builder, self.builder.get_vector_type(self.llvm_type)
        if mask is None:
            return self._decode(builder.llvm.load(self.address, typ=vector_type, align=1))
        arguments = [self.address, _UNALIGNED, mask.resolve_value(), vector_type(None)]
        overloaded_types = [vector_type, POINTER]
        raw = builder.call_intrinsic("llvm.masked.load", vector_type, arguments, overloaded_types)
        return self._decode(raw.value)

    def store(self, vector: VectorValue, mask: VectorValue | None = None) -> ir.Instruction:
        """Store contiguous elements, and return the instruction."""
        builder, raw = self.builder, self._encode(vector)
        if mask is None:
            return builder.llvm.store(raw, self.address, align=1)
        arguments = [raw, self.address, _UNALIGNED, mask.resolve_value()]
        return builder.call_intrinsic(
            "llvm.masked.store", ir.VoidType(), arguments, [raw.type, POINTER]
        ).value

    def load_lanes(self, byte_offsets: Sequence[ValueLike]) -> VectorValue:
        """Load each lane from its own scalar offset. This is faster than the gather instruction."""
        llvm, raw = self.builder.llvm, self.builder.get_vector_type(self.llvm_type)(None)
        for lane, offset in enumerate(byte_offsets):
            element = llvm.load(self.offset_by_bytes(offset).address, typ=self.llvm_type, align=1)
            raw = llvm.insert_element(raw, element, I32(lane))
        return self._decode(raw)

    def gather(self, byte_offsets: VectorValue) -> VectorValue:
        lanes = range(self.builder.width)
        return self.load_lanes([byte_offsets.extract_lane(lane) for lane in lanes])

    def scatter(self, vector: VectorValue, byte_offsets: VectorValue, mask: VectorValue) -> None:
        builder, raw = self.builder, self._encode(vector)
        addresses = (byte_offsets + self.to_integer()).resolve_value()
        pointers = builder.llvm.inttoptr(addresses, builder.get_vector_type(POINTER))
        arguments = [raw, pointers, _UNALIGNED, mask.resolve_value()]
        overloaded_types = [raw.type, pointers.type]
        builder.call_intrinsic("llvm.masked.scatter", ir.VoidType(), arguments, overloaded_types)

    def prefetch(self) -> None:
        """Prefetch the cache lines of one vector. A prefetch cannot fault, at any address."""
        for_reading, into_l2_cache, as_data = I32(0), I32(2), I32(1)
        for offset in range(0, self.item_size * self.builder.width, CACHE_LINE_BYTES):
            arguments = [self.offset_by_bytes(offset).address, for_reading, into_l2_cache, as_data]
            self.builder.call_intrinsic("llvm.prefetch", ir.VoidType(), arguments, [POINTER])

    def _decode(self, value: ir.Value) -> VectorValue:
        raw = VectorValue(self.builder, value)
        if self.storage_dtype == "float16":
            return half_precision.decode_float16(raw)
        if self.storage_dtype == "bfloat16":
            return half_precision.decode_bfloat16(raw)
        if self.storage_dtype == "bool":
            return raw != 0
        if self.storage_dtype == "uint64":
            # Saturate, so that a large label cannot wrap around to a negative `ignore_index`.
            return self.builder.where(raw < 0, 2**63 - 1, raw)
        if self.storage_dtype.startswith("uint"):
            return raw.to_dtype(I64 if self.item_size == 4 else I32, signed=False)
        return raw if self.item_size >= 4 else raw.to_dtype(I32)

    def _encode(self, value: VectorValue) -> ir.Value:
        if self.storage_dtype == "float16":
            return half_precision.encode_float16(value.to_dtype(F32)).resolve_value()
        if self.storage_dtype == "bfloat16":
            return half_precision.encode_bfloat16(value.to_dtype(F32)).resolve_value()
        return value.to_dtype(self.llvm_type).resolve_value()


class MaskedAccess:
    """Loads and stores that touch only the first `count` lanes, or all lanes if `count` is None.

    `always_mask` omits the runtime check for a full vector, where a full vector is rare. In the
    methods, `stride` is in bytes and is used only for strided access.
    """

    def __init__(
        self, builder: VectorBuilder, count: VectorValue | None = None, *, always_mask: bool = False
    ) -> None:
        self.builder, self.count, self.always_mask = builder, count, always_mask
        self.mask = builder.get_prefix_mask(builder.width if count is None else count)

    def _emit_contiguous[Result: (VectorValue, None)](
        self, emit_with_mask: Callable[[VectorValue | None], Result]
    ) -> Result:
        if self.count is None:
            return emit_with_mask(None)
        if self.always_mask:
            return emit_with_mask(self.mask)
        # Masked loads and stores are slow without AVX-512, so full vectors use unmasked ones.
        is_full = self.count >= self.builder.width
        return self.builder.if_else(
            is_full, lambda: emit_with_mask(None), lambda: emit_with_mask(self.mask)
        )

    def load(self, start: Pointer, stride: VectorValue, access: Access) -> VectorValue:
        if access == "broadcast":
            return start.load_broadcast()
        if access == "contiguous":
            return self._emit_contiguous(start.load)
        return self.builder.if_else(
            stride == 2 * start.item_size,
            lambda: self._load_even_elements(start),
            lambda: self._load_strided(start, stride),
        )

    def _load_even_elements(self, start: Pointer) -> VectorValue:
        builder, width = self.builder, self.builder.width
        count = width if self.count is None else builder.minimum(self.count, width).to_dtype(I32)
        with builder.use_width(2 * width):
            # The mask excludes the final odd element, which may be past the end of the array.
            pairs = start.load(builder.get_prefix_mask(2 * count - 1)).value
        return VectorValue(builder, builder.shuffle(pairs, pairs, list(range(0, 2 * width, 2))))

    def _load_strided(self, start: Pointer, stride: VectorValue) -> VectorValue:
        indices: Sequence[ValueLike] = range(self.builder.width)
        if self.count is not None:
            # Inactive lanes reload the last element, to stay in bounds.
            indices = [self.builder.minimum(self.count - 1, index) for index in indices]
        return start.load_lanes([stride * index for index in indices])

    def store(
        self, vector: VectorValue, start: Pointer, stride: VectorValue, access: Access
    ) -> None:
        def store_with_mask(mask: VectorValue | None) -> None:
            start.store(vector, mask)

        if access == "contiguous":
            self._emit_contiguous(store_with_mask)
        else:
            start.scatter(vector, self.builder.get_lane_indices(I64) * stride, self.mask)

    def fill_inactive(self, vector: VectorValue, fill_value: float) -> VectorValue:
        """Replace the lanes from `count` on with `fill_value`."""
        return vector if self.count is None else self.builder.where(self.mask, vector, fill_value)
