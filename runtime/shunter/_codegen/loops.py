"""Loop nests for a CPU, written once in a small typed language with Python's syntax, and rendered as C or Rust.

Types       index, which never overflows; i8 to i64 and u8 to u64, which wrap; f32 and f64; Pointer[T]
Statements  assignment, which declares a name at its first use in a block; if, while, break, continue, return;
            `for i in range(...)`, and `for i in parallel(count)` where threads may share the turns
Operands    of an operator have one type, which a plain number takes on; // and % round towards zero, as in C
Built in    a type's name, which converts; array(T, count), uninitialized; pointer(T, p); bits(x) and from_bits(n);
            sqrt, fma, min, max; polynomial(x, lowest, ...); by_width(if 32 bits, if 64);
            one_of(n, first, second, ...)
Vectors     vector_load(p), vector_store(p, v), vector_splat(x), vector_add(u, v), vector_fma(u, v, w)

A function is rendered only if it is called. Its first parameter may be Float, Signed, Unsigned, Integer or Number: T
then stands for the argument's type, BITS for its width, and I for the integer as wide. It is inlined unless it is
@apart, or @external and so only named.
"""

import ast
import math
import operator
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

_SIGNED, _UNSIGNED = ("i8", "i16", "i32", "i64"), ("u8", "u16", "u32", "u64")
INTEGERS, FLOATS = _SIGNED + _UNSIGNED, ("f32", "f64")
_KINDS = {"Float": FLOATS, "Signed": _SIGNED, "Unsigned": _UNSIGNED, "Integer": INTEGERS, "Number": INTEGERS + FLOATS}
_AS_WIDE = {"f32": "i32", "f64": "i64", "i32": "f32", "i64": "f64"}
_OPERATORS: dict[type, tuple[str, Callable[[Any, Any], Any]]] = {
    ast.Add: ("+", operator.add),
    ast.Sub: ("-", operator.sub),
    ast.Mult: ("*", operator.mul),
    ast.Div: ("/", operator.truediv),
    ast.FloorDiv: ("/", operator.floordiv),
    ast.Mod: ("%", operator.mod),
    ast.LShift: ("<<", operator.lshift),
    ast.RShift: (">>", operator.rshift),
    ast.BitAnd: ("&", operator.and_),
    ast.BitOr: ("|", operator.or_),
    ast.BitXor: ("^", operator.xor),
}
_COMPARISONS = {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}
_NUMBERS = {"INFINITY": math.inf, "NAN": math.nan, "ZERO": 0, "ONE": 1}


@dataclass(frozen=True, slots=True)
class VectorUnit:
    """An instruction set. Its register tile is in rows and in panels of 64 bytes."""

    name: str
    arch: str | None  # None for code that any processor runs
    vector_bytes: int
    tile_rows: int
    tile_panels: int
    features: str = ""  # beyond the architecture's own

    @property
    def has_fma(self) -> bool:
        return self.arch is not None


class Term(NamedTuple):
    text: str
    type: str  # empty for a plain number
    number: float = 0


class Syntax(ABC):
    """A language's own spellings. Each gives text that can be an operand as it is, or a whole statement."""

    @abstractmethod
    def literal(self, number: float, kind: str) -> str: ...

    @abstractmethod
    def arithmetic(self, a: str, symbol: str, b: str, kind: str) -> str: ...

    @abstractmethod
    def cast(self, x: str, kind: str) -> str: ...

    @abstractmethod
    def choice(self, condition: str, a: str, b: str) -> str: ...

    @abstractmethod
    def element(self, pointer: str, index: str) -> str: ...

    @abstractmethod
    def intrinsic(self, name: str, kind: str, arguments: Sequence[str]) -> str:
        """bits, from_bits, sqrt or fma. `kind` is the float's."""

    @abstractmethod
    def declaration(self, name: str, kind: str, value: str) -> str: ...

    @abstractmethod
    def array(self, name: str, kind: str, count: int) -> str: ...

    @abstractmethod
    def loop(self, name: str, start: str, stop: str, step: str | None, shared: bool, has_fault: bool) -> list[str]:
        """Up to the opening brace."""

    @abstractmethod
    def signature(
        self, name: str, parameters: Sequence[tuple[str, str]], result: str, unit: VectorUnit, inline: bool
    ) -> str: ...

    @abstractmethod
    def vectors(self, kind: str, name: str, unit: VectorUnit) -> str:
        """The type `name`, and its functions NAME_load and so on."""


def width_of(kind: str) -> int:
    return int(kind[1:]) // 8


class Renderer:
    """Gathers the text of functions for one vector unit, each after those that it calls."""

    def __init__(self, syntax: Syntax, unit: VectorUnit, source: str) -> None:
        self.syntax, self.unit = syntax, unit
        self.texts: dict[str, str] = {}
        self._definitions: defaultdict[str, list[ast.FunctionDef]] = defaultdict(list)
        for definition in ast.parse(source).body:
            assert isinstance(definition, ast.FunctionDef)
            self._definitions[definition.name].append(definition)

    def function(self, name: str, first: str) -> tuple[str, list[str], str]:
        """The rendered name, the parameters' types and the result's, for a first argument of this type."""
        for definition in self._definitions[name]:
            declared = ast.unparse(definition.args.args[0].annotation or definition)
            if len(self._definitions[name]) > 1 and first not in _KINDS.get(declared, (declared,)):
                continue
            full = "_".join([name, *[first] * (first in _KINDS["Number"]), self.unit.name])
            body = _Body(self, first)
            parameters = [(each.arg, body.type_of(each.annotation)) for each in definition.args.args]
            result = body.type_of(definition.returns)
            if "external" in map(ast.unparse, definition.decorator_list):
                full = name
            elif full not in self.texts:
                head = self.syntax.signature(full, parameters, result, self.unit, not definition.decorator_list)
                lines = body.block(definition.body, {**dict(parameters), "return": result})
                about = ast.get_docstring(definition)
                self.texts[full] = "\n".join([*[f"// {about}"] * bool(about), head + " {", *lines, "}"])
            return full, [kind for _, kind in parameters], result
        raise TypeError(f"there is no function {name} of {first}")

    def vector(self, kind: str) -> str:
        name = f"{kind}_{self.unit.name}"
        self.texts.setdefault(name, self.syntax.vectors(kind, name, self.unit))
        return name


class _Body:
    def __init__(self, renderer: Renderer, generic: str) -> None:
        self._renderer, self._syntax, self._generic = renderer, renderer.syntax, generic
        self._names: dict[str, str] = {}

    def type_of(self, node: ast.expr | None) -> str:
        if isinstance(node, ast.Subscript):
            return "*" + self.type_of(node.slice)
        name = ast.unparse(node) if node else ""
        return self._generic if name in ("T", *_KINDS) else _AS_WIDE[self._generic] if name == "I" else name

    def block(self, statements: Sequence[ast.stmt], names: dict[str, str] | None = None) -> list[str]:
        outer, self._names = self._names, self._names | (names or {})
        lines = ["  " + line for statement in statements for line in self._statement(statement)]
        self._names = outer
        return lines

    def _statement(self, node: ast.stmt) -> list[str]:
        match node:
            case ast.Assign([ast.Name(name)], ast.Call(ast.Name("array"), [element, count])):
                self._names[name] = "*" + self.type_of(element)
                return [self._syntax.array(name, self.type_of(element), int(self._term(count).number))]
            case ast.Assign([ast.Name(name)], value) if name not in self._names:
                (term,) = self._alike(value)
                self._names[name] = term.type
                return [self._syntax.declaration(name, term.type, term.text)]
            case ast.Assign([target], value):
                place = self._term(target)
                return [f"{place.text} = {self._as(value, place.type)};"]
            case ast.AugAssign(target, op, value):
                return self._statement(ast.Assign([target], ast.BinOp(target, op, value), lineno=0))
            case ast.For(ast.Name(name), ast.Call(ast.Name(how), bounds), body):
                texts = [self._as(bound, "index") for bound in [ast.Constant(0)] * (len(bounds) == 1) + bounds]
                step = texts[2] if texts[2:] else None
                head = self._syntax.loop(name, texts[0], texts[1], step, how == "parallel", "fault" in self._names)
                return [*head, *self.block(body, {name: "index"}), "}"]
            case ast.While(test, body):
                return [f"while {self._as(test, 'bool')} {{", *self.block(body), "}"]
            case ast.If(test, body, otherwise):
                rest = ["} else {", *self.block(otherwise)] if otherwise else []
                return [f"if {self._as(test, 'bool')} {{", *self.block(body), *rest, "}"]
            case ast.Return(value) if value:
                return [f"return {self._as(value, self._names['return'])};"]
            case ast.Break() | ast.Continue():
                return [ast.unparse(node) + ";"]
            case ast.Expr(ast.Constant()) | ast.Pass():
                return []
            case ast.Expr(value):
                return [self._term(value).text + ";"]
        raise TypeError(f"cannot render {ast.unparse(node)}")

    def _as(self, node: ast.expr, kind: str) -> str:
        return self._typed(self._term(node), kind).text

    def _typed(self, term: Term, kind: str) -> Term:
        if term.type not in ("", kind):
            raise TypeError(f"{term.text} is {term.type}, not {kind}")
        return term if term.type else Term(self._syntax.literal(term.number, kind), kind)

    def _alike(self, *nodes: ast.expr | Term) -> list[Term]:
        terms = [node if isinstance(node, Term) else self._term(node) for node in nodes]
        kind = next((term.type for term in terms if term.type), "index")
        return [self._typed(term, kind) for term in terms]

    def _term(self, node: ast.expr) -> Term:
        syntax = self._syntax
        match node:
            case ast.Constant(int(number) | float(number)):
                return Term("", "", number)
            case ast.Name("BITS"):
                return Term("", "", 8 * width_of(self._generic))
            case ast.Name(name):
                return Term("", "", _NUMBERS[name]) if name in _NUMBERS else Term(name, self._names[name])
            case ast.Subscript(pointer, index):
                base = self._term(pointer)
                return Term(syntax.element(base.text, self._as(index, "index")), base.type[1:])
            case ast.UnaryOp(ast.Not(), operand):
                return Term(f"(!{self._as(operand, 'bool')})", "bool")
            case ast.UnaryOp(ast.USub(), operand):
                x = self._term(operand)
                if x.type in FLOATS:
                    return Term(f"(-{x.text})", x.type)
                return self._arithmetic(Term("", "", 0), ast.Sub(), x)
            case ast.BinOp(left, op, right):
                return self._arithmetic(self._term(left), op, self._term(right))
            case ast.BoolOp(op, values):
                joint = " && " if isinstance(op, ast.And) else " || "
                return Term(f"({joint.join(self._as(value, 'bool') for value in values)})", "bool")
            case ast.Compare(left, [comparison], [right]):
                a, b = self._alike(left, right)
                return Term(f"({a.text} {_COMPARISONS[type(comparison)]} {b.text})", "bool")
            case ast.IfExp(test, left, right):
                a, b = self._alike(left, right)
                return Term(syntax.choice(self._as(test, "bool"), a.text, b.text), a.type)
            case ast.Call(ast.Name(name), arguments):
                return self._call(name, arguments)
        raise TypeError(f"cannot render {ast.unparse(node)}")

    def _arithmetic(self, a: Term, op: ast.operator, b: Term) -> Term:
        symbol, fold = _OPERATORS[type(op)]
        if not a.type and not b.type:
            return Term("", "", fold(a.number, b.number))
        if a.type.startswith("*"):
            b = self._typed(b, "index")
        else:
            a, b = self._alike(a, b)
        return Term(self._syntax.arithmetic(a.text, symbol, b.text, a.type), a.type)

    def _call(self, name: str, arguments: list[ast.expr]) -> Term:
        syntax = self._syntax
        if name in ("index", "T", "I", *INTEGERS, *FLOATS):
            x, kind = self._term(arguments[0]), self.type_of(ast.Name(name))
            return self._typed(x, kind) if x.type in ("", kind) else Term(syntax.cast(x.text, kind), kind)
        if name == "pointer":
            kind = "*" + self.type_of(arguments[0])
            return Term(syntax.cast(self._term(arguments[1]).text, kind), kind)
        if name == "by_width":
            return self._term(arguments[width_of(self._generic) == 8])
        if name == "polynomial":
            x_node, lowest, *rest = arguments
            if not rest:
                return self._term(lowest)
            return self._call("fma", [ast.Call(ast.Name(name), [x_node, *rest], []), x_node, lowest])
        if name == "one_of":
            number, (*earlier, chosen) = self._as(arguments[0], "index"), self._alike(*arguments[1:])
            for at, term in reversed(list(enumerate(earlier))):
                chosen = Term(syntax.choice(f"({number} == {at})", term.text, chosen.text), term.type)
            return chosen
        if name in ("min", "max"):
            a, b = self._alike(*arguments)
            return Term(syntax.choice(f"({a.text} {'<' if name == 'min' else '>'} {b.text})", a.text, b.text), a.type)
        if name == "fma" and not self._renderer.unit.has_fma:
            a, b, c = self._alike(*arguments)
            return self._arithmetic(self._arithmetic(a, ast.Mult(), b), ast.Add(), c)
        if name in ("bits", "from_bits", "sqrt", "fma"):
            terms = self._alike(*arguments)
            kind = _AS_WIDE[terms[0].type] if name.endswith("bits") else terms[0].type
            real = kind if kind in FLOATS else terms[0].type
            return Term(syntax.intrinsic(name, real, [term.text for term in terms]), kind)
        terms = [self._term(argument) for argument in arguments]
        if name.startswith("vector_"):
            vector = self._renderer.vector(terms[0].type.lstrip("*")[:3])
            return Term(f"{vector}{name.removeprefix('vector')}({', '.join(term.text for term in terms)})", vector)
        full, kinds, result = self._renderer.function(name, terms[0].type)
        texts = (self._typed(term, kind).text for term, kind in zip(terms, kinds, strict=True))
        called = f"{full}({', '.join(texts)})"
        return Term(f"({called})" if result == "bool" else called, result)  # C's conditions need the brackets
