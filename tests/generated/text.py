"""Lists as MLIR spells them."""


def listed(items):
    return ", ".join(map(str, items))


def typed(values):
    return f"{listed(value.name for value in values)} : {listed(value.type for value in values)}"


def declared(values):
    return listed(f"{value.name}: {value.type}" for value in values)
