import math

from tasks.reporting.table import NumericCell, Table

ROWS = [["=1+1", NumericCell(-1.5, 0.25)], ["[a] 5% \\input{x}", NumericCell(math.nan)]]
TABLE = Table("t", "", ["Variant", "Top-1"], ROWS)


def test_csv_escapes_formulas():
    assert TABLE.to_csv() == "Variant,Top-1,Top-1 sd\n'=1+1,-1.5,0.25\n[a] 5% \\input{x},,\n"


def test_latex_escapes_commands():
    expected = "=1+1 & -1.50 $\\pm$ 0.25 \\\\\n{}[a] 5\\% \\textbackslash input\\{x\\}"
    assert expected in TABLE.to_latex()


def test_latex_converts_unicode_symbols():
    table = Table("t", "", ["α ≤ 1"], [["a"]])  # noqa: RUF001
    assert r"$\alpha$ $\le$ 1" in table.to_latex()
