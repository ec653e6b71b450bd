from compatibility import surface


def test_no_public_name_flag_or_schema_is_lost_and_each_new_one_is_recorded():
    present, recorded = surface.present(), surface.recorded()
    assert sorted(recorded - present) == [], "programs that use these would break"
    assert sorted(present - recorded) == [], "record these with `make surface`"
