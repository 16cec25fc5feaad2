import terrace
from terrace.dialects import arith
from terrace.ir.rewrite import Rules, rewrite


def test_a_rule_that_erases_its_neighbour_does_not_restart_the_block():
    count = 100
    lines = (
        f"%n{i} = arith.negf %v{i} : f32\n %v{i + 1} = arith.addf %n{i}, %v0 : f32"
        for i in range(count)
    )
    body = "\n".join(lines)
    module = terrace.parse(f"func.func @f(%v0: f32) -> f32 {{ {body} return %v{count} : f32 }}")
    rules, visits = Rules(), []

    @rules.rule(arith.AddF)
    def subtract(op, b):
        negation = op.lhs.owner
        op.replace(b.add(arith.SubF(op.rhs, negation.operand)).values)
        negation.erase()
        return True

    rules.rule(arith.SubF)(lambda op, b: visits.append(op))
    rewrite(module, rules)
    assert set(visits) == set(module.find(arith.SubF)) and len(set(visits)) == count
    assert len(visits) < 5 * count
