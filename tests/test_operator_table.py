from scripts import operator_table


def test_the_operator_table_is_current():
    page = operator_table.PAGE.read_text(encoding="utf-8")
    assert page == operator_table.render(), "run: python scripts/operator_table.py"
