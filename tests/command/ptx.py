"""Runs one thread of a PTX kernel, for the few instructions that the doctor's kernel has."""

import operator
import re

_OPERATIONS = {
    "mov": lambda value: value,
    "add": operator.add,
    "mul.lo": operator.mul,
    "mul.wide": operator.mul,
    "mad.lo": lambda first, second, third: first * second + third,
    "shr": operator.rshift,
    "setp.ge": operator.ge,
    "setp.ne": operator.ne,
}


def run_thread(text, values, memory, clock):
    """`values` has the parameters and the special registers, `memory` words by address, and `clock` yields times."""
    body = re.sub(r"//.*", "", text).partition("{")[2].rpartition("}")[0]
    steps = [it.strip() for it in re.sub(r"(\w+:)", r"\1;", body).split(";")]
    values = dict(values)

    def value_of(operand):
        if operand == "%globaltimer":
            return next(clock)
        return int(operand) if operand.isdigit() else values[operand.strip("[]")]

    place = 0
    while True:
        step, place = steps[place], place + 1
        if step.endswith(":") or step.startswith((".reg", "griddepcontrol")):
            continue
        negated, guard, name, rest = re.fullmatch(r"(?:@(!?)(%\w+) )?(\S+) ?(.*)", step).groups()
        if guard and bool(values[guard]) == bool(negated):
            continue
        target, *sources = rest.split(", ")
        kind, _, width = name.rpartition(".u")
        if name == "ret":
            return
        if name == "bra":
            place = steps.index(f"{target}:")
        elif kind == "ld.param":
            values[target] = value_of(sources[0])
        elif name == "ld.u32":
            values[target] = memory[value_of(sources[0])]
        elif name == "st.u32":
            memory[value_of(target)] = value_of(sources[0])
        else:
            bits = int(width) * (2 if kind == "mul.wide" else 1)
            values[target] = _OPERATIONS[kind](*map(value_of, sources)) % (1 << bits)
