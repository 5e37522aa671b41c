"""Turns the PTX of one `asm` statement into calls of ptx.h.

None of its text reaches the C++: only numbers, and words that a pattern here lists. What cannot be translated stops
the kernel by name if a thread gets there, so it is harmless in a function that is never called.
"""

import re
import struct
from collections import ChainMap
from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple

_B, _U, _S = "b(16|32|64)", "u(16|32|64)", "s(16|32|64)"
_I, _ANY_INTEGER = f"({_U}|{_S})", "[us](8|16|32|64)"
_ROUND, _WHOLE = r"\.r[nzmp]", r"\.r[nzmp]i"
_F32, _F16, _BF16 = r"(\.ftz)?(\.sat)?\.f32", r"(\.ftz)?(\.sat)?\.f16(x2)?", r"\.bf16(x2)?"
_FLOAT = rf"((\.ftz)?\.f(32|16|16x2)|{_BF16}|\.f64)"
_CLAMPS, _SMALL = r"(\.relu|\.satfinite){0,2}", r"\.(e4m3|e5m2|e2m1)x2"
_COMPUTED = (
    (rf"mov\.(pred|{_B}|{_I}|f32|f64)|not\.(pred|{_B})|cnot\.{_B}|(popc|clz|brev)\.b(32|64)", 1),
    (rf"bfind(\.shiftamt)?\.[us](32|64)|(abs|neg)(\.{_S}|{_FLOAT})", 1),
    (rf"(rcp|sqrt)((\.approx|{_ROUND})(\.ftz)?\.f32|\.rn\.f64)|(rsqrt|ex2|lg2|sin|cos)\.approx(\.ftz)?\.f32", 1),
    (rf"ex2\.approx(\.f16(x2)?|\.ftz{_BF16})|tanh\.approx\.(f32|b?f16(x2)?)", 1),
    (rf"cvt(\.sat)?\.{_ANY_INTEGER}\.{_ANY_INTEGER}|cvt{_WHOLE}(\.ftz)?(\.sat)?\.{_ANY_INTEGER}\.(b?f16|f32|f64)", 1),
    (rf"cvt({_ROUND}(\.ftz)?(\.sat)?\.(b?f16|f32)|\.rn(\.sat)?\.f64)\.{_ANY_INTEGER}", 1),
    (rf"cvt({_ROUND}|{_WHOLE})?(\.ftz)?(\.sat)?(\.(b?f16|f32|f64)){{2}}|cvt\.r(n|z|na){_CLAMPS}\.(b?f16|tf32)\.f32", 1),
    (rf"cvt\.rn{_CLAMPS}({_SMALL}\.b?f16x2|\.b?f16x2{_SMALL})", 1),
    (r"cvt(\.r[zp]\.satfinite\.ue8m0x2\.bf16x2|\.rn\.bf16x2\.ue8m0x2)", 1),
    (rf"cvt(\.r[nz]{_CLAMPS}\.b?f16x2|\.rn{_CLAMPS}{_SMALL}|\.r[zp]\.satfinite\.ue8m0x2)\.f32", 2),
    (rf"(and|or|xor)\.(pred|{_B})|shl\.{_B}|shr\.({_B}|{_I})|copysign\.f(32|64)", 2),
    (rf"(add|sub|div|rem|min|max)\.{_I}|(add|sub)\.sat\.s32|mul\.((lo|hi)\.{_I}|wide\.[us](16|32))", 2),
    (rf"(add|sub|mul)(({_ROUND})?{_F32}|(\.rn)?({_F16}|{_BF16}|\.f64))", 2),
    (rf"div((\.approx|\.full|{_ROUND})(\.ftz)?\.f32|\.rn\.f64)", 2),
    (r"(min|max)((\.ftz)?(\.NaN)?(\.xorsign\.abs)?\.(f32|b?f16(x2)?)|\.f64)", 2),
    (rf"setp\.(eq|ne|lt|le|gt|ge|lo|ls|hi|hs)\.({_B}|{_I})", 2),
    (r"setp\.((eq|ne|lt|le|gt|ge)u?|num|nan)(\.ftz)?\.(b?f16|f32|f64)", 2),
    (rf"prmt\.b32|shf\.[lr]\.(wrap|clamp)\.b32|bfe\.[us](32|64)|dp4a\.[us]32\.[us]32|selp\.({_B}|{_I}|f32|f64)", 3),
    (rf"mad\.((lo|hi)\.{_I}|wide\.[us](16|32))|(mad|fma)({_ROUND}{_F32}|\.rn\.f64)", 3),
    (rf"fma\.rn({_F16}|(\.ftz)?(\.relu)?\.b?f16(x2)?)", 3),
    (r"lop3\.b32|bfi\.b(32|64)", 4),
)
"""Those that make one register from others, each with the number of its sources."""
_KIND = re.compile(r"pred|[bus]\d+|(b|t)?f\d+(x2)?|u?e\dm\dx2")
_SPECIAL = {
    "laneid": "portable::lane()",
    "lanemask_eq": "(1u << portable::lane())",
    "lanemask_lt": "((1u << portable::lane()) - 1)",
    "lanemask_le": "((2u << portable::lane()) - 1)",
    "lanemask_ge": "(~0u << portable::lane())",
    "lanemask_gt": "(~1u << portable::lane())",
    **{
        f"{name}.{axis}": f"::{variable}.{axis}"
        for name, variable in {"tid": "threadIdx", "ntid": "blockDim", "ctaid": "blockIdx", "nctaid": "gridDim"}.items()
        for axis in "xyz"
    },
}
_CASTS = {"f": "float", "d": "double", "h": "", "r": "", "l": "", "n": ""}
"""The constraints."""
_STATEMENT = re.compile(r"\s*(?:(?P<brace>[{}])|(?:@(?P<guard>\S+)\s+)?(?P<opcode>[\w.:]+)(?P<rest>[^;]*);|\Z|;)")
_ARGUMENT = re.compile(r"\{[^{}]*\}|\[[^\[\]]*\]|[^,]+")
_HINTS = r"(\.(nc|ca|cg|cs|lu|cv|wb|wt|L1::\w+|L2::(\d+B|evict_\w+)))*"
_ORDER, _SCOPE = r"\.(relaxed|acquire|release|acq_rel)", r"\.(cta|cluster|gpu|sys)"
_SPACE = r"(\.global|\.shared(::cta)?)?"


class Operand(NamedTuple):
    constraint: str
    expression: str
    """C++, in its parentheses."""


class _RefusalError(Exception):
    pass


def translated(template: str, operands: Sequence[Operand]) -> str:
    """One statement on one line, without its semicolon."""
    if not template.strip():
        return ""  # It only keeps the device compiler from moving code.
    try:
        return _Assembly(operands).translated(re.sub(r"//[^\n]*|/\*.*?\*/", " ", template, flags=re.DOTALL))
    except _RefusalError as refusal:
        words = re.sub(r"[^\w.:%|!\[\]{}+ -]", "", " ".join(str(refusal).split()), flags=re.ASCII)
        return f'emu::unsupported("{words[:200]} in inline assembly")'


class _Assembly:
    """Operand n is the variable emu_n, and the registers that it declares follow those."""

    def __init__(self, operands: Sequence[Operand]) -> None:
        self._operands, self._numbers = operands, count(len(operands))
        self._names = ChainMap({str(number): f"emu_{number}" for number in range(len(operands))})
        self._written, self._inputs, self._predicates = set[str](), set[str](), set[str]()
        self._is_guarded = False

    def translated(self, text: str) -> str:
        body, done = "", 0
        while done < len(text):
            if not (found := _STATEMENT.match(text, done)):
                raise _RefusalError(f"the text {text[done:]}")
            body, done = body + self._statement(found), found.end()
        first = len(self._operands)
        ends = [self._ends(number, *operand) for number, operand in enumerate(self._operands)]
        ends += [(f"emu::ptx::Bits emu_{n} = emu::ptx::unset; ", "") for n in range(first, next(self._numbers))]
        return f"do {{ {''.join(start for start, _ in ends)}{body}{''.join(end for _, end in ends)}}} while (0)"

    def _ends(self, number: int, constraint: str, expression: str) -> tuple[str, str]:
        """What an operand needs before the instructions, and after them."""
        name, letter = f"emu_{number}", constraint.lstrip("=+&")
        if letter not in _CASTS:
            raise _RefusalError(f"the constraint {constraint}")
        read = f"emu::ptx::Bits {name} = emu::ptx::bits_of({_CASTS[letter]}"
        unset = f"emu::ptx::Bits {name} = emu::ptx::unset; "
        if letter == constraint:  # An input that is written first only lends its register, and may hold nothing.
            return f"{read}{expression}); " if name in self._inputs else f"(void){expression}; {unset}", ""
        start = f"{read}({name}_out)); " if "+" in constraint else unset
        return f"auto& {name}_out = {expression}; {start}", f"emu::ptx::assign({name}_out, {name}); "

    def _statement(self, found: re.Match[str]) -> str:
        if found["brace"]:
            self._names = self._names.new_child() if found["brace"] == "{" else self._names.parents
        if not (opcode := found["opcode"]):
            return ""
        if opcode.startswith(".reg"):
            return self._declare(opcode + found["rest"])
        arguments = _ARGUMENT.findall("".join(found["rest"].split()))
        guard = f"if ({self._source(found['guard'])}) " if found["guard"] else ""
        self._is_guarded = bool(guard)
        for pattern, counts, handler in _HANDLERS:
            if re.fullmatch(pattern, opcode) and len(arguments) in counts:
                return f"{guard}{{ {handler(self, opcode.split('.'), *arguments)}; }} "
        raise _RefusalError(f"the label {opcode[:-1]}" if opcode.endswith(":") else f"the instruction {opcode}")

    def _declare(self, text: str) -> str:
        if not (found := re.fullmatch(r"\.reg\s*\.(?:pred|[bus](?:8|16|32|64)|b?f16(?:x2)?|f32|f64)\s+([^.]*)", text)):
            raise _RefusalError(f"the declaration {text}")
        for each in "".join(found[1].split()).split(","):
            stem, number = many.groups() if (many := re.fullmatch(r"(.*)<(\d{1,3})>", each)) else (each, None)
            for suffix in range(int(number)) if number else [""]:
                self._names[f"{stem.lstrip('%')}{suffix}"] = name = f"emu_{next(self._numbers)}"
                self._predicates |= {name} if ".pred" in text else set()
        return ""

    def _source(self, text: str, kind: str = "b64") -> str:
        if text.startswith("!"):
            return f"!{self._source(text[1:])}"
        if (bits := _literal(text, kind)) is not None:
            return f"{bits % 2**64}ul"
        if text.startswith("%") and text.lstrip("%") in _SPECIAL:
            return _SPECIAL[text.lstrip("%")]
        self._inputs |= {name := self._register(text)} - self._written
        return name

    def _register(self, text: str) -> str:
        if (name := self._names.get(text.lstrip("%"))) is None:
            raise _RefusalError(f"the operand {text}")
        return name

    def _set(self, text: str, value: str) -> str:
        if text == "_":
            return f"(void)({value})"
        self._written |= set() if self._is_guarded else {self._register(text)}
        return f"{self._register(text)} = {value}"

    def _set_each(self, text: str, value: Callable[[int], str]) -> str:
        return "; ".join(self._set(each, value(index)) for index, each in enumerate(_members(text)))

    def _sources(self, text: str, kind: str = "b64") -> list[str]:
        return [self._source(each, kind) for each in _members(text)]

    def _address(self, text: str, words: Sequence[str]) -> str:
        if not (found := re.fullmatch(r"\[([^+]+)(?:\+(.+))?\]", text)):
            raise _RefusalError(f"the address {text}")
        space = next((word.partition(":")[0] for word in words if word.startswith(("global", "shared"))), "")
        address = f"{self._source(found[1])} + {self._source(found[2] or '0')}"
        return f"emu::ptx::from_{space}({address})" if space else f"(void*)({address})"

    def computed(self, words: list[str], target: str, *sources: str) -> str:
        if words[0] == "mov" and "{" in target + sources[0]:
            return self._moved_parts(words[1], target, sources[0])
        values = ", ".join(self._source(each, words[-1]) for each in sources)
        return self._set(target, f"{_function(words[0])}({_form(words[1:])}, {values})")

    def _moved_parts(self, kind: str, target: str, source: str) -> str:
        parts = max(len(_members(target)), len(_members(source)))
        if kind[0] != "b" or parts not in (2, 4) or ("{" in target and "{" in source):
            raise _RefusalError(f"a mov.{kind} of {parts} parts")
        bits = int(kind[1:]) // parts
        if "{" in source:
            shifted = (f"{part} % {2**bits} << {i * bits}" for i, part in enumerate(self._sources(source)))
            return self._set(target, " | ".join(shifted))
        whole = f"const emu::ptx::Bits emu_whole = {self._source(source)}; "
        return whole + self._set_each(target, lambda i: f"(emu_whole >> {i * bits}) % {2**bits}")

    def loaded(self, words: list[str], target: str, address: str) -> str:
        given = f"{self._address(address, words)}, {_is_atomic(words)}"
        run = f"emu::ptx::load<{_element(words)}, {len(_members(target))}>({given})"
        return f"const auto emu_run = {run}; " + self._set_each(target, lambda i: f"emu_run.at[{i}]")

    def stored(self, words: list[str], address: str, source: str) -> str:
        values = ", ".join(self._sources(source, words[-1]))
        return f"emu::ptx::store<{_element(words)}>({self._address(address, words)}, {_is_atomic(words)}, {values})"

    def reduced(self, words: list[str], *arguments: str) -> str:
        *target, address, source = arguments
        operation = next(word for word in words if word in ("add", "min", "max", "and", "or", "xor", "exch"))
        form = _form(["ftz", "f32"] if words[-1] == "f32" and "shared" not in "".join(words) else words[-1:])
        value = self._source(source, words[-1])
        given = f"{self._address(address, words)}, {len(target)}, {_function(operation)}, {form}, {value}"
        return self._set(target[0] if target else "_", f"emu::ptx::reduce<{_element(words)}>({given})")

    def converted_address(self, words: list[str], target: str, source: str) -> str:
        value = self._source(source)
        if words[-2] == "global":
            return self._set(target, value)
        if "to" in words:
            return self._set(target, f"emu::ptx::to_shared((void*){value})")
        return self._set(target, f"(uint64_t)emu::ptx::from_shared({value})")

    def shuffled(self, words: list[str], targets: str, *sources: str) -> str:
        (target, _, is_inside), (value, by, limits, mask) = targets.partition("|"), map(self._source, sources)
        lane = f"const int emu_lane = emu::ptx::source_lane({_form(words[2:])}, portable::lane(), {by}, {limits}); "
        moved = self._set(target, f"::shuffled({mask}, uint({value}), emu_lane < 0 ? portable::lane() : emu_lane)")
        return f"{lane}{moved}; {self._set(is_inside or '_', 'emu_lane >= 0')}"

    def combined(self, words: list[str], target: str, value: str, mask: str) -> str:
        given = f"{self._source(mask)}, {'int' if words[-1] == 's32' else 'uint'}({self._source(value)})"
        return self._set(target, f"__{'reduce_' * (words[0] == 'redux')}{words[2]}_sync({given})")

    def elected(self, _: list[str], targets: str, mask: str) -> str:
        lane, _bar, is_elected = targets.partition("|")
        leader = f"const int emu_lane = __builtin_ctz(__ballot_sync({self._source(mask)}, true)); "
        return f"{leader}{self._set(lane, 'emu_lane')}; {self._set(is_elected, 'emu_lane == portable::lane()')}"

    def active(self, _: list[str], target: str) -> str:
        return self._set(target, "__activemask()")

    def met(self, words: list[str], number: str, threads: str = "0") -> str:
        return f"emu::barrier({self._source(number)}, {self._source(threads)}, {int('sync' in words)})"

    def copied(self, _: list[str], shared: str, source: str, size: str, present: str = "") -> str:
        """The last is the number of bytes to read, or a predicate that says to read none."""
        places = f"{self._address(shared, ['shared'])}, {self._address(source, [])}"
        whole, last = self._source(size), self._source(present or size)
        count = f"{last} ? 0 : {whole}" if last.lstrip("!") in self._predicates else last
        return f"emu::ptx::copy({places}, {whole}, {count})"

    def moved_matrices(self, words: list[str], first: str, second: str) -> str:
        stores = words[0] == "stmatrix"
        address, registers = (first, second) if stores else (second, first)
        number, given = len(_members(registers)), _words(self._sources(registers) if stores else [])
        kind = f"{number}, {int('trans' in words)}, {int(stores)}"
        move = f"emu::move_matrices({self._address(address, words)}, emu_words, {kind})"
        results = "" if stores else self._set_each(registers, lambda i: f"emu_words[{i}]")
        return f"uint emu_words[4] = {given}; {move}; {results}"

    def multiplied(self, words: list[str], target: str, *sources: str) -> str:
        shape, (sums, a, b, start) = ", ".join(re.findall(r"\d+", words[3])), words[-4:]
        if sums != start:
            raise _RefusalError(f"an mma from {start} to {sums}")
        given = (_words(self._sources(each, kind)) for each, kind in zip(sources, ("b32", "b32", sums), strict=True))
        arrays = ", ".join(f"emu_{name}[8] = {each}" for name, each in zip("abc", given, strict=True))
        product = f"tl::mma_sync<emu::Type::{a}, emu::Type::{b}, emu::Type::{sums}, {shape}, false, true>"
        return f"uint {arrays}; {product}(emu_c, emu_a, emu_b); " + self._set_each(target, lambda i: f"emu_c[{i}]")

    def called(self, function: str, sources: Sequence[str]) -> str:
        return f"{function}({', '.join(map(self._source, sources))})"


def _literal(text: str, kind: str) -> int | None:
    """Its bits as an operand of that kind."""
    if found := re.fullmatch(r"0[fF]([\da-fA-F]{8})|0[dD]([\da-fA-F]{16})", text):
        if kind not in ("f32", "f64") or bool(found[1]) == (kind == "f32"):
            return int(found[1] or found[2], 16)
        (value,) = struct.unpack(">f" if found[1] else ">d", bytes.fromhex(found[1] or found[2]))
    elif re.fullmatch(r"-?\d+\.\d*([eE][-+]?\d+)?", text) and kind in ("f32", "f64"):
        value = float(text)
    elif found := re.fullmatch(r"(-?)(0[xX][\da-fA-F]+|0[bB][01]+|0[0-7]*|[1-9]\d{0,19})U?", text):
        number = int(found[1] + found[2], 8 if found[2][0] == "0" and found[2].isdigit() else 0)
        if number and "f" in kind:
            raise _RefusalError(f"the integer {text} as an operand of {kind}")
        return number
    elif text[:1].isdigit():
        raise _RefusalError(f"the operand {text}")
    else:
        return None
    if kind == "f32" and float("inf") > abs(value) >= 2.0**128 - 2.0**103:
        value *= float("inf")
    return int.from_bytes(struct.pack(">f" if kind == "f32" else ">d", value))


def _members(text: str) -> list[str]:
    return text.strip("{}").split(",")


def _words(values: Sequence[str]) -> str:
    return "{" + ", ".join(f"uint({each})" for each in values) + "}"


def _function(name: str) -> str:
    return f"emu::ptx::{name}{'_' * (name in ('and', 'or', 'xor', 'not'))}"


def _form(words: Sequence[str]) -> str:
    kinds = [word for word in words if _KIND.fullmatch(word)]
    modifiers = (word for word in words if word not in (*kinds, "abs"))  # .xorsign implies it.
    return f"emu::ptx::form<{', '.join(f'emu::ptx::{word}' for word in (kinds[0], kinds[-1], *modifiers))}>"


def _element(words: Sequence[str]) -> str:
    bits = 32 if words[-1].endswith("x2") else words[-1].lstrip("bufs")
    return f"{'u' * (words[-1][0] != 's')}int{bits}_t"


def _is_atomic(words: Sequence[str]) -> int:
    return int(not {"volatile", "relaxed", "acquire", "release"}.isdisjoint(words))


def _calling(function: str) -> Callable[..., str]:
    return lambda assembly, _, *sources: assembly.called(function, sources)


_ACCESS = rf"(\.weak|\.volatile|{_ORDER}{_SCOPE})?{_SPACE}{_HINTS}(\.v[248])?\.([bus](8|16|32|64)|f32|f64)"
_OPERATION = r"(add|min|max)\.[us](32|64)|add\.f(32|64)|add\.noftz\.b?f16(x2)?|(and|or|xor|exch)\.b(32|64)"
_UPDATE = rf"({_ORDER})?({_SCOPE})?{_SPACE}\.({_OPERATION})"
_FACTORS = (
    r"k(8|16)\.row\.col\.(f32(\.f16\.f16|\.bf16\.bf16)\.f32|f16\.f16\.f16\.f16)|k[48]\.row\.col\.f32\.tf32\.tf32\.f32"
)
_BYTE_FACTORS = r"k(16|32)\.row\.col\.(s32(\.[us]8){2}\.s32|f32(\.e4m3|\.e5m2){2}\.f32)"
_HANDLERS: tuple[tuple[str, Sequence[int], Callable[..., str]], ...] = (
    *((pattern, [1 + sources], _Assembly.computed) for pattern, sources in _COMPUTED),
    (f"ld{_ACCESS}", [2], _Assembly.loaded),
    (f"st{_ACCESS}", [2], _Assembly.stored),
    (f"atom{_UPDATE}", [3], _Assembly.reduced),
    (f"red{_UPDATE}", [2], _Assembly.reduced),
    (r"cvta(\.to)?\.(global|shared(::cta)?)\.u64", [2], _Assembly.converted_address),
    (r"shfl\.sync\.(up|down|bfly|idx)\.b32", [5], _Assembly.shuffled),
    (
        r"vote\.sync\.((any|all)\.pred|ballot\.b32)|redux\.sync\.((add|min|max)\.[us]32|(and|or|xor)\.b32)",
        [3],
        _Assembly.combined,
    ),
    (r"elect\.sync", [2], _Assembly.elected),
    (r"activemask\.b32", [1], _Assembly.active),
    (r"bar(rier)?(\.cta)?\.(sync|arrive)(\.aligned)?", [1, 2], _Assembly.met),
    (r"bar\.warp\.sync", [1], _calling("__syncwarp")),
    (r"cp\.async\.c[ag]\.shared(::cta)?\.global(\.L2::\d+B)?", [3, 4], _Assembly.copied),
    (r"cp\.async\.commit_group", [0], _calling("emu::commit_copies")),
    (r"cp\.async\.wait_group", [1], _calling("emu::wait_copies")),
    (r"cp\.async\.wait_all", [0], lambda *_: "emu::wait_copies(-1)"),
    (
        r"(ld|st)matrix\.sync\.aligned(\.m8n8|\.x[124]|\.trans){2,3}(\.shared(::cta)?)?\.b16",
        [2],
        _Assembly.moved_matrices,
    ),
    (rf"mma\.sync\.aligned\.m16n8({_FACTORS}|{_BYTE_FACTORS})", [4], _Assembly.multiplied),
    (r"fence\.proxy\.async(\.shared::cta)?", [0], _calling("emu::fence_proxy")),
    (rf"membar\.(cta|gl|sys)|fence(\.sc|\.acq_rel|\.acquire|\.release)?{_SCOPE}", [0], _calling("__threadfence")),
    (r"nanosleep\.u32", [1], _calling("__nanosleep")),
    (r"trap", [0], _calling("__trap")),
    (r"prefetch(\.global)?\.L[12](::evict_\w+)?|setmaxnreg\.(inc|dec)\.sync\.aligned\.u32", [1], lambda *_: ""),
)
"""Each has the pattern of its opcodes, and the numbers of arguments that it takes."""
