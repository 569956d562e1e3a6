"""The arithmetic that a formula may contain, such as log(x + 1).

Formula libraries pass such parts to Python's `eval`. A saved model must not run code, so here they
are parsed into a tree of the few allowed operations.
"""

import ast
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from spark_em.core.arrays import Array
from spark_em.core.design_state import Recurrence
from spark_em.core.errors import SettingError
from spark_em.core.messages import format_names
from spark_em.families.formulas.polynomials import evaluate_polynomial, standardize_values

#: Each degree of `poly` costs a pass over the rows.
_MAX_DEGREE = 30
#: The tokens that Python would misread: names, which may be keywords or start with a digit, and ^.
#: Strings, numbers, functions and keyword arguments are matched only to be skipped.
_TOKEN = re.compile(
    r"""`(?P<quoted>[^`]*)` | "[^"]*" | '[^']*' | (?P<caret>\^)
    | (?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?(?![\w.]) | [\w.]++\s*[(=] | (?:True|False)(?![\w.])
    | (?P<bare>[\w.]+)""",
    re.VERBOSE,
)
_IDENTIFIER = re.compile(r"__name\d+__")
_BOOLEANS = {"TRUE": True, "T": True, "FALSE": False, "F": False}

_FUNCTIONS: dict[str, np.ufunc] = {
    "I": np.positive,
    "log": np.log,
    "log1p": np.log1p,
    "log2": np.log2,
    "log10": np.log10,
    "exp": np.exp,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "sin": np.sin,
    "cos": np.cos,
}
_OPERATORS: dict[type[ast.AST], np.ufunc] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
}
_INVERSES: dict[np.ufunc, Callable[[Array], Array]] = {
    np.log: np.exp,
    np.log1p: np.expm1,
    np.log2: np.exp2,
    np.log10: lambda exponents: 10**exponents,
}

#: A column name, a constant, or a function of subtrees.
type Tree = str | float | Call | Scale | Polynomial
type Recurrences = Mapping[str, Recurrence]


@dataclass(frozen=True)
class Call:
    function: np.ufunc
    arguments: tuple[Tree, ...]


@dataclass(frozen=True)
class LearnedCall:
    """A function of `argument` that depends on the training rows. `text` keys its recurrence."""

    text: str
    argument: Tree
    degree: int

    def get_recurrence(self, recurrences: Recurrences) -> Recurrence:
        if self.text not in recurrences:
            raise SettingError(
                f'"{self.text}" is learned by a fit; with given parameters, compute it as a column'
            )
        return recurrences[self.text]


@dataclass(frozen=True)
class Scale(LearnedCall):
    centers: bool
    scales: bool


@dataclass(frozen=True)
class Polynomial(LearnedCall):
    """The column of `order` in poly(argument, degree)."""

    order: int


@dataclass(frozen=True)
class Expression:
    """One factor of a formula.

    Attributes:
        is_categorical: Whether it has the form C(column) or factor(column).
        base_level: The reference level that C(column, Treatment(level)) names.
        is_offset: Whether it has the form offset(…).
        basis: The columns of poly(…). `tree` is then its argument.
    """

    text: str
    tree: Tree
    is_categorical: bool = False
    base_level: object = None
    is_offset: bool = False
    basis: tuple[Expression, ...] = ()

    @property
    def columns(self) -> list[str]:
        return [node for node in _list_nodes(self.tree) if isinstance(node, str)]

    @property
    def learned_calls(self) -> list[LearnedCall]:
        """The calls of `poly` and `scale`, each after those in its argument."""
        return [node for node in _list_nodes(self.tree) if isinstance(node, LearnedCall)]

    @property
    def is_column(self) -> bool:
        """Whether it is one column, without arithmetic."""
        return isinstance(self.tree, str) and not self.basis and not self.is_offset

    def evaluate(self, columns: Mapping[str, Array], recurrences: Recurrences) -> Array:
        with np.errstate(all="ignore"):  # `Design.check` reports the rows where it is not finite.
            return np.asarray(_evaluate_tree(self.tree, columns, recurrences))

    def invert(self, values: Array) -> Array:
        """Return the values of its column for which it evaluates to `values`."""
        match self.tree:
            case str():
                return values
            case Call(function, (str(),)) if function in _INVERSES:
                return _INVERSES[function](values)
        raise SettingError(
            f'the response "{self.text}" cannot be inverted to draw rows; compute it as a column'
        )


def parse_expression(text: str) -> Expression:
    """Return the expression of one factor, or raise a SettingError if it is not allowed."""
    return _Parser(text).parse_root()


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        #: Maps each identifier that stands for a name to the name as written, with any backticks.
        self._names: dict[str, str] = {}

    def parse_root(self) -> Expression:
        source = _TOKEN.sub(self._replace_token, self._text.removeprefix("as."))
        try:
            root = ast.parse(source.strip(), mode="eval").body
        except SyntaxError:
            raise self._build_error() from None
        expression = self._build_expression(root)
        if not expression.columns:
            raise self._build_error()
        return expression

    def _replace_token(self, match: re.Match[str]) -> str:
        if match.lastgroup is None:
            return match[0]
        if match.lastgroup == "caret":
            return "**"
        identifier = f"__name{len(self._names)}__"
        self._names[identifier] = match[0]
        return identifier

    def _format_node(self, node: ast.expr) -> str:
        return _IDENTIFIER.sub(lambda match: self._names.get(match[0], match[0]), ast.unparse(node))

    def _build_expression(self, root: ast.expr) -> Expression:
        text = self._format_node(root)
        match root:
            case ast.Call(ast.Name("C" | "factor"), [ast.Name() as column], []):
                return Expression(text, self._build_tree(column), is_categorical=True)
            case ast.Call(ast.Name("C"), [ast.Name() as column, coding], []):
                base_level = self._parse_base_level(coding)
                return Expression(text, self._build_tree(column), True, base_level)
            case ast.Call(ast.Name("offset"), [argument], []):
                return Expression(text, self._build_tree(argument), is_offset=True)
            case ast.Call(ast.Name("poly"), [argument, *_]):
                polynomial = Expression(text, self._build_tree(argument))
                return replace(polynomial, basis=self._build_basis(polynomial, root))
        return Expression(text, self._build_tree(root))

    def _build_basis(self, polynomial: Expression, call: ast.Call) -> tuple[Expression, ...]:
        degree, is_raw = self._parse_options(call, degree=1, raw=False)
        text = polynomial.text
        if not 1 <= degree <= _MAX_DEGREE:
            raise SettingError(f'the formula\'s "{text}" needs a degree of 1 to {_MAX_DEGREE}')
        basis = []
        for order in range(1, degree + 1):
            power = Call(np.power, (polynomial.tree, float(order)))
            tree = power if is_raw else Polynomial(text, polynomial.tree, degree, order)
            basis.append(Expression(f"{text}[{order}]", tree))
        return tuple(basis)

    def _parse_options(self, call: ast.Call, **defaults: int) -> list[int]:
        """Return the arguments after the first, which must have the types of their `defaults`."""
        nodes: dict[str | None, ast.expr] = dict(zip(defaults, call.args[1:], strict=False))
        nodes |= {keyword.arg: keyword.value for keyword in call.keywords}
        if len(nodes) != len(call.args) - 1 + len(call.keywords):
            raise self._build_error()
        options = dict(defaults)
        for name, node in nodes.items():
            boolean = _BOOLEANS.get(self._format_node(node))
            value = node.value if isinstance(node, ast.Constant) else boolean
            if name not in defaults or type(value) is not type(defaults[name]):
                raise self._build_error()
            assert isinstance(value, int)
            options[name] = value
        return list(options.values())

    def _parse_base_level(self, coding: ast.expr) -> object:
        if isinstance(coding, ast.Call):
            is_treatment = ast.unparse(coding.func) in ("Treatment", "contr.treatment")
            match [*coding.args, *(keyword.value for keyword in coding.keywords)]:
                case [ast.Constant(level)] if is_treatment:
                    return level
        raise self._build_error()

    def _build_tree(self, node: ast.expr) -> Tree:
        match node:
            case ast.Name(identifier) if identifier in self._names:
                return self._names[identifier].strip("`")
            case ast.Constant(int() | float() as number):
                return float(number)
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
                operands = (self._build_tree(left), self._build_tree(right))
                return Call(_OPERATORS[type(operator)], operands)
            case ast.UnaryOp(operator, operand) if type(operator) in _OPERATORS:
                return Call(_OPERATORS[type(operator)], (self._build_tree(operand),))
            case ast.Call(ast.Name("scale"), [argument, *_]):
                centers, scales = map(bool, self._parse_options(node, center=True, scale=True))
                scale = Scale(
                    self._format_node(node), self._build_tree(argument), 1, centers, scales
                )
                if Expression(scale.text, scale).columns:
                    return scale
            case ast.Call(function, [argument], []):
                name = ast.unparse(function).removeprefix("np.")
                if name in _FUNCTIONS:
                    return Call(_FUNCTIONS[name], (self._build_tree(argument),))
        raise self._build_error()

    def _build_error(self) -> SettingError:
        return SettingError(
            f'the formula\'s "{self._text}" is not allowed; the operations are + - * / ^, '
            "factor(column), C(column), offset(x), poly(x, degree, raw), scale(x, center, scale) "
            f"and {format_names(_FUNCTIONS)}. Compute anything else as a column first"
        )


def _list_nodes(tree: Tree) -> list[Tree]:
    """Return the nodes of `tree` in post-order."""
    if isinstance(tree, Call):
        return [*(node for argument in tree.arguments for node in _list_nodes(argument)), tree]
    return [*_list_nodes(tree.argument), tree] if isinstance(tree, LearnedCall) else [tree]


def _evaluate_tree(
    tree: Tree, columns: Mapping[str, Array], recurrences: Recurrences
) -> Array | float:
    if isinstance(tree, Call):
        arguments = (_evaluate_tree(argument, columns, recurrences) for argument in tree.arguments)
        return tree.function(*arguments)
    if isinstance(tree, LearnedCall):
        x = np.asarray(_evaluate_tree(tree.argument, columns, recurrences))
        recurrence = tree.get_recurrence(recurrences)
        if isinstance(tree, Polynomial):
            return evaluate_polynomial(recurrence, tree.order, x)
        return standardize_values(recurrence, x, tree.centers, tree.scales)
    return columns[tree] if isinstance(tree, str) else tree
