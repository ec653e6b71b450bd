import ast

from compatibility import surface


def is_loosened(fact, present):
    """Needing fewer arguments breaks no caller."""
    name, needs, needed = fact.partition(" needs ")
    now = [each.removeprefix(name + needs) for each in present if each.startswith(name + needs)]
    return bool(needs and now) and set(ast.literal_eval(now[0])) < set(ast.literal_eval(needed))


def test_no_public_name_flag_or_schema_is_lost_and_each_new_one_is_recorded():
    present, recorded = surface.present(), surface.recorded()
    lost = [fact for fact in sorted(recorded - present) if not is_loosened(fact, present)]
    assert lost == [], "programs that use these would break"
    assert sorted(present - recorded) == [], "record these with `make surface`"
