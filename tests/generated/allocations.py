"""Seeded programs that allocate buffers, pass them through all kinds of control flow and free few.

Every buffer is a `memref<?xi32>` of four elements. Branches follow a random sequence that the
program keeps in its argument `%state`, and each read is folded into that sequence, so any
difference in what is read shows there.
"""

import random

T = "memref<?xi32>"
PRELUDE = f"""
memref.global "private" @table : memref<4xi32> = dense<[5, 6, 7, 8]>
func.func private @mix(%state: memref<i32>, %x: i32) -> i32 {{
  %a = arith.constant 1103515245 : i32
  %c = arith.constant 12345 : i32
  %s = arith.constant 16 : i32
  %0 = memref.load %state[] : memref<i32>
  %1 = arith.addi %0, %x : i32
  %2 = arith.muli %1, %a : i32
  %3 = arith.addi %2, %c : i32
  memref.store %3, %state[] : memref<i32>
  %4 = arith.shrui %3, %s : i32
  return %4 : i32
}}
func.func private @below(%state: memref<i32>, %n: index) -> index {{
  %one = arith.constant 1 : i32
  %0 = func.call @mix(%state, %one) : (memref<i32>, i32) -> i32
  %1 = arith.index_cast %0 : i32 to index
  %2 = arith.remui %1, %n : index
  return %2 : index
}}
func.func private @discard(%b: {T}) {{
  memref.dealloc %b : {T}
  return
}}"""


def types(count):
    return ", ".join([T] * count)


def typed(values):
    return f"{', '.join(values)} : {types(len(values))}"


def declared(values):
    return ", ".join(f"{value}: {T}" for value in values)


class Writer:
    def __init__(self, seed):
        self.random, self.lines, self.count = random.Random(seed), [PRELUDE], 0
        self.functions, self.current = [], None
        self.dynamic_share = self.random.choice([0, 0.5, 1])

    def name(self, sigil="%"):
        self.count += 1
        return f"{sigil}v{self.count}"

    def names(self, count):
        return [self.name() for _ in range(count)]

    def emit(self, line, results=0):
        names = self.names(results)
        self.lines.append(f"{', '.join(names)} = {line}" if names else line)
        return names

    def value(self, line):
        return self.emit(line, 1)[0]

    def below(self, bound):
        return self.value(f"func.call @below(%state, %c{bound}) : (memref<i32>, index) -> index")

    def coin(self):
        return self.value(f"arith.cmpi eq, {self.below(2)}, %c0 : index")

    def pick(self, scope, count):
        return [self.random.choice(scope[-self.random.choice([2, 4, 99]) :]) for _ in range(count)]

    def allocate(self):
        if self.random.random() < self.dynamic_share:
            buffer = self.value(f"memref.alloc(%c4) : {T}")
        else:
            static = self.value("memref.alloc() : memref<4xi32>")
            buffer = self.value(f"memref.cast {static} : memref<4xi32> to {T}")
        number = self.value(f"arith.index_cast {self.below(99)} : index to i32")
        self.emit(f"linalg.fill ins({number} : i32) outs({buffer} : {T})")
        return buffer

    def touch(self, buffer):
        old = self.value(f"memref.load {buffer}[%c1] : {T}")
        new = self.value(f"func.call @mix(%state, {old}) : (memref<i32>, i32) -> i32")
        self.emit(f"memref.store {new}, {buffer}[%c1] : {T}")

    def block(self, scope, depth, results):
        scope = list(scope)
        for _ in range(self.random.randint(0, 3) if depth else self.random.randint(3, 7)):
            scope += self.statement(scope, depth + 1)
        return self.pick(scope, results)

    def yielding(self, scope, depth, count):
        self.emit(f"scf.yield {typed(self.block(scope, depth, count))}")

    def statement(self, scope, depth):
        kinds = ["alloc"] * 4 + ["touch"] * 3 + ["select", "view", "global", "by_hand", "call"]
        kinds += ["if", "switch", "for", "for", "while", "branches", "forall"] * (depth < 3)
        count = self.random.randint(1, 3)
        return getattr(self, f"write_{self.random.choice(kinds)}")(scope, depth, count) or []

    def write_alloc(self, scope, depth, count):
        return [self.allocate()]

    def write_touch(self, scope, depth, count):
        for buffer in self.pick(scope, count):
            self.touch(buffer)

    def write_select(self, scope, depth, count):
        return self.emit(f"arith.select {self.coin()}, {', '.join(self.pick(scope, 2))} : {T}", 1)

    def write_view(self, scope, depth, count):
        strided = "memref<?xi32, strided<[1]>>"
        (source,) = self.pick(scope, 1)
        view = self.value(f"memref.subview {source}[0] [%c4] [1] : {T} to {strided}")
        return self.emit(f"memref.cast {view} : {strided} to {T}", 1)

    def write_global(self, scope, depth, count):
        table = self.value("memref.get_global @table : memref<4xi32>")
        return self.emit(f"memref.cast {table} : memref<4xi32> to {T}", 1)

    def write_by_hand(self, scope, depth, count):
        self.touch(buffer := self.allocate())
        call = f"func.call @discard({buffer}) : ({T}) -> ()"
        self.emit(call if count == 1 else f"memref.dealloc {buffer} : {T}")

    def call(self, function, fuel, scope):
        name, inputs, outputs = function
        arguments = ", ".join(["%state", fuel, *self.pick(scope, inputs)])
        signature = f"(memref<i32>, index, {types(inputs)}) -> ({types(outputs)})"
        return self.emit(f"func.call @{name}({arguments}) : {signature}", outputs)

    def write_call(self, scope, depth, count):
        if self.functions and count > 1:
            return self.call(self.random.choice(self.functions), "%c1", scope)
        outputs = self.current[2]
        more = self.value("arith.cmpi sgt, %fuel, %c0 : index")
        results = self.emit(f"scf.if {more} -> ({types(outputs)}) {{", outputs)
        less = self.value("arith.subi %fuel, %c1 : index")
        self.yielding(scope + self.call(self.current, less, scope), 3, outputs)
        self.emit("} else {")
        self.yielding(scope, 3, outputs)
        self.emit("}")
        return results

    def write_if(self, scope, depth, count):
        results = self.emit(f"scf.if {self.coin()} -> ({types(count)}) {{", count)
        for end in "} else {", "}":
            self.yielding(scope, depth, count)
            self.emit(end)
        return results

    def write_switch(self, scope, depth, count):
        results = self.emit(f"scf.index_switch {self.below(3)} -> {types(count)}", count)
        for label in "case 0", "case 1", "default":
            self.emit(f"{label} {{")
            self.yielding(scope, depth, count)
            self.emit("}")
        return results

    def carrying(self, scope, count):
        carried = self.names(count)
        return carried, [
            f"{c} = {i}" for c, i in zip(carried, self.pick(scope, count), strict=True)
        ]

    def write_for(self, scope, depth, count):
        carried, inits = self.carrying(scope, count)
        head = f"scf.for {self.name()} = %c0 to {self.below(5)} step %c1"
        results = self.emit(f"{head} iter_args({', '.join(inits)}) -> ({types(count)}) {{", count)
        self.yielding(scope + carried, depth, count)
        self.emit("}")
        return results

    def write_while(self, scope, depth, count):
        (carried, inits), passed = self.carrying(scope, count), self.random.randint(1, 3)
        signature = f"({types(count)}) -> ({types(passed)})"
        results = self.emit(f"scf.while ({', '.join(inits)}) : {signature} {{", passed)
        values = self.block(scope + carried, depth, passed)
        self.emit(f"scf.condition({self.coin()}) {typed(values)}")
        self.emit(f"}} do {{\n^bb0({declared(received := self.names(passed))}):")
        self.yielding(scope + received, depth, count)
        self.emit("}")
        return results

    def write_forall(self, scope, depth, count):
        self.emit(f"scf.forall ({self.name()}) in (1) {{")
        self.block(scope, depth, 0)
        self.emit("}")

    def write_branches(self, scope, depth, count):
        results = self.emit(f"scf.execute_region -> ({types(count)}) {{", count)
        self.branches(scope, depth, count, "scf.yield")
        self.emit("}")
        return results

    def branches(self, scope, depth, count, end):
        """Blocks that may jump to any block, and always to a later one too."""
        blocks = [(self.name("^"), self.names(self.random.randint(1, 2))) for _ in range(3)]

        def jump(scope, label, arguments):
            return f"{label}({typed(self.pick(scope, len(arguments)))})"

        scope = [*scope, self.allocate()]
        self.emit(f"cf.br {jump(scope, *blocks[0])}")
        for position, (label, arguments) in enumerate(blocks):
            self.emit(f"{label}({declared(arguments)}):")
            inner = scope + arguments
            inner += self.block(inner, depth + 1, 2)
            scope = scope if position else inner  # The first dominates the others.
            if position == 2 or (position == 1 and self.random.random() < 0.3):
                self.emit(f"{end} {typed(self.pick(inner, count))}")
            else:
                ways = jump(inner, *blocks[position + 1]), jump(inner, *self.random.choice(blocks))
                self.emit(f"cf.cond_br {self.coin()}, {', '.join(ways)}")

    def function(self, name):
        inputs, outputs = (2, 2) if name == "main" else self.random.choices([1, 2, 3], k=2)
        self.current, scope = (name, inputs, outputs), self.names(inputs)
        self.emit(
            f"func.func {'' if name == 'main' else 'private '}@{name}"
            f"(%state: memref<i32>, %fuel: index, {declared(scope)}) -> ({types(outputs)}) {{"
        )
        for number in 0, 1, 2, 3, 4, 5, 99:
            self.emit(f"%c{number} = arith.constant {number} : index")
        if self.random.random() < 0.2:
            self.branches(scope, 0, outputs, "return")
        else:
            self.emit(f"return {typed(self.block(scope, int(name != 'main'), outputs))}")
        self.emit("}")
        self.functions.append(self.current)


def buffer_program(seed):
    """Its `@main` takes the state, a depth of recursion and two buffers, and returns two."""
    writer = Writer(seed)
    for name in "f", "g", "main":
        writer.function(name)
    return "\n".join(writer.lines)
