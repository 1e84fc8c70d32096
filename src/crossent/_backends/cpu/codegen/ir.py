"""SIMD values whose Python operators emit LLVM instructions, and the builder that they emit into.

Explicit vectors guarantee vectorization and fix the order of summation, so no fast-math flag is
needed. LLVM lowers each vector to the registers that the target has.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partialmethod
from typing import cast

from llvmlite import ir

BOOL, I8, I16, I32, I64 = (ir.IntType(bit_width) for bit_width in (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
POINTER = ir.PointerType()

# A runtime value, or a compile-time constant.
type ValueLike = VectorValue | float
type BinaryOp = Callable[[VectorValue, VectorValue], VectorValue]


def is_float(dtype: ir.Type) -> bool:
    return dtype in (F16, F32, F64)


def get_bit_width(dtype: ir.Type) -> int:
    return {F16: 16, F32: 32, F64: 64}[dtype] if is_float(dtype) else int(dtype.width)


def _get_dtype(llvm_type: ir.Type) -> ir.Type:
    return llvm_type.element if isinstance(llvm_type, ir.VectorType) else llvm_type


def _mangle_type(llvm_type: ir.Type) -> str:
    if isinstance(llvm_type, ir.VectorType):
        return f"v{llvm_type.count}{_mangle_type(llvm_type.element)}"
    return str(llvm_type.intrinsic_name)


class VectorValue:
    """An LLVM vector, or an LLVM scalar that is broadcast when it is combined with a vector."""

    def __init__(self, builder: "VectorBuilder", value: ir.Value) -> None:
        self.builder, self.value = builder, value
        self.is_vector = isinstance(value.type, ir.VectorType)
        self.dtype = _get_dtype(value.type)
        self._is_in_row_scope = builder.row_scope is not None

    def _emit_binary(
        self, int_opcode: str, float_opcode: str, is_reflected: bool, other: ValueLike
    ) -> "VectorValue":
        a, b = self.builder.promote(*((other, self) if is_reflected else (self, other)))
        opcode = float_opcode if is_float(_get_dtype(a.type)) else int_opcode
        return VectorValue(self.builder, getattr(self.builder.llvm, opcode)(a, b))

    def compare(self, predicate: str, other: ValueLike) -> "VectorValue":
        """Emit an ordered comparison, which is false in lanes where either operand is NaN."""
        a, b = self.builder.promote(self, other)
        llvm = self.builder.llvm
        emit = llvm.fcmp_ordered if is_float(_get_dtype(a.type)) else llvm.icmp_signed
        return VectorValue(self.builder, emit(predicate, a, b))

    __add__ = __radd__ = partialmethod(_emit_binary, "add", "fadd", False)
    __mul__ = __rmul__ = partialmethod(_emit_binary, "mul", "fmul", False)
    __sub__ = partialmethod(_emit_binary, "sub", "fsub", False)
    __rsub__ = partialmethod(_emit_binary, "sub", "fsub", True)
    __truediv__ = partialmethod(_emit_binary, "", "fdiv", False)
    __rtruediv__ = partialmethod(_emit_binary, "", "fdiv", True)
    __and__ = __rand__ = partialmethod(_emit_binary, "and_", "", False)
    __or__ = __ror__ = partialmethod(_emit_binary, "or_", "", False)
    __lshift__ = partialmethod(_emit_binary, "shl", "", False)
    __rshift__ = partialmethod(_emit_binary, "ashr", "", False)
    __lt__ = partialmethod(compare, "<")
    __le__ = partialmethod(compare, "<=")
    __gt__ = partialmethod(compare, ">")
    __ge__ = partialmethod(compare, ">=")

    def __eq__(self, other: ValueLike) -> "VectorValue":  # type: ignore[override]
        return self.compare("==", other)

    def __ne__(self, other: ValueLike) -> "VectorValue":  # type: ignore[override]
        return ~(self == other)

    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        raise TypeError("A VectorValue has no truth value at compile time. Use where().")

    def __neg__(self) -> "VectorValue":
        return VectorValue(self.builder, self.builder.llvm.fneg(self.resolve_value()))

    def __invert__(self) -> "VectorValue":
        return VectorValue(self.builder, self.builder.llvm.not_(self.resolve_value()))

    def resolve_value(self) -> ir.Value:
        """Return the LLVM value to use at the insertion point (see `VectorBuilder.row_scope`)."""
        row_scope = self.builder.row_scope
        if row_scope and self.is_vector and not self._is_in_row_scope:
            return row_scope(self)
        return self.value

    def _get_result_type(self, dtype: ir.Type) -> ir.Type:
        return self.builder.get_vector_type(dtype) if self.is_vector else dtype

    def to_dtype(self, dtype: ir.Type, *, signed: bool = True) -> "VectorValue":
        """Convert numerically. Conversion from a float to an integer is not supported."""
        llvm, source_dtype = self.builder.llvm, self.dtype
        if source_dtype == dtype:
            return self
        signed = signed and source_dtype != BOOL
        is_widening = get_bit_width(dtype) > get_bit_width(source_dtype)
        if is_float(source_dtype):
            convert = llvm.fpext if is_widening else llvm.fptrunc
        elif is_float(dtype):
            convert = llvm.sitofp if signed else llvm.uitofp
        else:
            convert = (llvm.sext if signed else llvm.zext) if is_widening else llvm.trunc
        return VectorValue(
            self.builder, convert(self.resolve_value(), self._get_result_type(dtype))
        )

    def bitcast(self, dtype: ir.Type) -> "VectorValue":
        result = self.builder.llvm.bitcast(self.resolve_value(), self._get_result_type(dtype))
        return VectorValue(self.builder, result)

    def extract_lane(self, lane: int) -> "VectorValue":
        scalar = self.builder.llvm.extract_element(self.resolve_value(), I32(lane))
        return VectorValue(self.builder, scalar)

    def reduce_any(self) -> "VectorValue":
        """Return a scalar that is true if any lane of this boolean vector is true."""
        return self.builder.call_intrinsic(
            "llvm.vector.reduce.or", BOOL, [self.resolve_value()], [self.value.type]
        )


class VectorBuilder:
    """Wraps an `ir.IRBuilder` to emit operations on vectors of `width` lanes."""

    def __init__(self, llvm: ir.IRBuilder, width: int, compute_dtype: ir.Type) -> None:
        self.llvm, self.width, self.compute_dtype = llvm, width, compute_dtype
        # Set inside a loop whose lanes are the classes of one row. The lanes of a vector defined
        # outside that loop are rows, so this function broadcasts the current row's lane.
        self.row_scope: Callable[[VectorValue], ir.Value] | None = None

    def get_vector_type(self, dtype: ir.Type) -> ir.VectorType:
        return ir.VectorType(dtype, self.width)

    @contextmanager
    def use_width(self, width: int) -> Iterator[None]:
        """Temporarily change `width`. Vectors of different widths cannot be combined."""
        previous_width, self.width = self.width, width
        yield
        self.width = previous_width

    def get_lane_indices(self, dtype: ir.Type) -> VectorValue:
        """Return the constant vector 0, 1, ..., width − 1."""
        return VectorValue(self, ir.Constant(self.get_vector_type(dtype), list(range(self.width))))

    def get_prefix_mask(self, count: ValueLike) -> VectorValue:
        """Return a mask that is true in the first `count` lanes."""
        return self.get_lane_indices(I32) < self.cast(count, I32, vector=False)

    def shuffle(self, a: ir.Value, b: ir.Value, indices: list[int]) -> ir.Value:
        """Select the lanes at `indices` from the concatenation of `a` and `b`."""
        return self.llvm.shuffle_vector(
            a, b, ir.Constant(ir.VectorType(I32, len(indices)), indices)
        )

    def _broadcast(self, scalar: ir.Value) -> ir.Value:
        undefined = ir.Constant(self.get_vector_type(scalar.type), ir.Undefined)
        in_first_lane = self.llvm.insert_element(undefined, scalar, I32(0))
        return self.shuffle(in_first_lane, undefined, [0] * self.width)

    def cast(self, operand: ValueLike, dtype: ir.Type, *, vector: bool = True) -> VectorValue:
        """Convert `operand` to `dtype`, and broadcast a scalar if `vector` is true."""
        if not isinstance(operand, VectorValue):
            constant = float(operand) if is_float(dtype) else int(operand)
            llvm_type = self.get_vector_type(dtype) if vector else dtype
            return VectorValue(self, ir.Constant(llvm_type, constant))
        converted = operand.to_dtype(dtype)
        if vector and not operand.is_vector:
            return VectorValue(self, self._broadcast(converted.value))
        return converted

    def promote(self, *operands: ValueLike, vector: bool = False) -> list[ir.Value]:
        """Convert the operands to a common type, which is a vector if any of them is.

        The widest vector determines the dtype. A float scalar only promotes integer vectors to the
        compute dtype, so a float64 option does not widen float32 data. Float arithmetic on scalars
        alone is in float64.
        """
        values = [x for x in operands if isinstance(x, VectorValue)]
        vector = vector or any(x.is_vector for x in values)
        candidates = [x.dtype for x in values if x.is_vector == vector]
        if any(isinstance(x, float) for x in operands) or any(is_float(x.dtype) for x in values):
            candidates = [*filter(is_float, candidates), self.compute_dtype if vector else F64]
        dtype = max(candidates or [x.dtype for x in values], key=get_bit_width)
        return [self.cast(x, dtype, vector=vector).resolve_value() for x in operands]

    def where(self, condition: VectorValue, if_true: ValueLike, if_false: ValueLike) -> VectorValue:
        a, b = self.promote(if_true, if_false, vector=condition.is_vector)
        return VectorValue(self, self.llvm.select(condition.resolve_value(), a, b))

    def minimum(self, a: VectorValue, b: ValueLike) -> VectorValue:
        return self.where(a < b, a, b)

    def maximum(self, a: VectorValue, b: ValueLike) -> VectorValue:
        """Return the larger operand, or `b` if `a` is NaN."""
        return self.where(a > b, a, b)

    def call_intrinsic(
        self,
        name: str,
        return_type: ir.Type,
        arguments: list[ir.Value],
        overloaded_types: list[ir.Type],
    ) -> VectorValue:
        """Call an LLVM intrinsic. Its full name is `name` followed by `overloaded_types`."""
        name = ".".join([name, *map(_mangle_type, overloaded_types)])
        signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
        function = self.llvm.module.declare_intrinsic(name, fnty=signature)
        return VectorValue(self, self.llvm.call(function, arguments))

    def call_elementwise(self, name: str, *operands: ValueLike) -> VectorValue:
        """Call an LLVM intrinsic whose operands and result have one type, such as llvm.fma."""
        arguments = self.promote(*operands)
        return self.call_intrinsic(name, arguments[0].type, arguments, [arguments[0].type])

    def assume(self, condition: VectorValue) -> None:
        self.llvm.assume(condition.value)

    def allocate_stack(self, llvm_type: ir.Type, count: int | None = None) -> ir.Value:
        """Emit an alloca in the entry block. Inside a loop it would grow the stack each time."""
        with self.llvm.goto_entry_block():
            return self.llvm.alloca(llvm_type, count)

    @contextmanager
    def for_range(
        self, start: ValueLike, stop: ValueLike, step: ValueLike, *, may_unroll: bool = False
    ) -> Iterator[VectorValue]:
        """Emit `for index in range(start, stop, step)` around the `with` block. Yield the index."""
        llvm = self.llvm
        counter = Variable(self, I64, 0, vector=False)
        counter.set(start)
        header, body, end = (llvm.append_basic_block(name) for name in ("header", "body", "end"))
        llvm.branch(header)
        llvm.position_at_end(header)
        index = counter.get()
        llvm.cbranch((index < stop).value, body, end)
        llvm.position_at_end(body)
        yield index
        counter.set(index + step)
        back_edge = llvm.branch(header)
        if not may_unroll:
            # Loop bodies are long and already vectorized, so unrolling only adds compile time.
            hint = llvm.module.add_metadata(["llvm.loop.unroll.disable"])
            # A loop ID must be a distinct node whose first operand is itself.
            loop_id = llvm.module.add_metadata([header.name, hint])
            loop_id.operands = (loop_id, hint)
            back_edge.set_metadata("llvm.loop", loop_id)
        llvm.position_at_end(end)

    def if_then(
        self, condition: VectorValue, *, likely: bool | None = None
    ) -> AbstractContextManager[object]:
        """Emit the `with` block under a scalar `condition`."""
        return cast(AbstractContextManager[object], self.llvm.if_then(condition.value, likely))

    def if_else[Result: (VectorValue, None)](
        self,
        condition: VectorValue,
        emit_likely: Callable[[], Result],
        emit_unlikely: Callable[[], Result],
    ) -> Result:
        """Emit `emit_likely() if condition else emit_unlikely()` for a scalar `condition`."""
        llvm = self.llvm
        incoming: list[tuple[ir.Value, ir.Block]] = []
        with llvm.if_else(condition.value, likely=True) as branches:
            for branch, emit in zip(branches, (emit_likely, emit_unlikely), strict=True):
                with branch:
                    result = emit()
                    if result is not None:
                        incoming.append((result.resolve_value(), llvm.block))
        if result is None:
            return None
        phi = llvm.phi(incoming[0][0].type)
        for value, block in incoming:
            phi.add_incoming(value, block)
        return VectorValue(self, phi)


class Variable:
    """A mutable value for loop-carried state. LLVM promotes its stack slot to a register."""

    def __init__(
        self, builder: VectorBuilder, dtype: ir.Type, initial_value: float, *, vector: bool = True
    ) -> None:
        self.builder, self.dtype, self.is_vector = builder, dtype, vector
        self.initial_value = initial_value
        self.address = builder.allocate_stack(builder.get_vector_type(dtype) if vector else dtype)
        with builder.llvm.goto_entry_block():
            self.set(initial_value)

    def get(self) -> VectorValue:
        return VectorValue(self.builder, self.builder.llvm.load(self.address))

    def set(self, value: ValueLike) -> None:
        converted = self.builder.cast(value, self.dtype, vector=self.is_vector)
        self.builder.llvm.store(converted.resolve_value(), self.address)

    def get_and_reset(self) -> VectorValue:
        """Return the value and restore the initial one, which is otherwise set once per call."""
        value = self.get()
        self.set(self.initial_value)
        return value
