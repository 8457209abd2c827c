import io

import pandas as pd

from tasks.reporting.findings import create_effects_table, describe_search
from tasks.runs.effects import Contrast, HyperparameterEffect

EFFECTS = [
    HyperparameterEffect("k", [(8, 4), (16, 8)], "too_few_trials"),
    HyperparameterEffect(
        "alpha", [0.02, 0.14, 1.0], "no_difference", Contrast(1.0, 0.02, 0.002, 0.01), 0.0
    ),
    HyperparameterEffect(
        "lr", [0.001, 0.003, 0.009], "important", Contrast(0.003, 0.009, 0.04, 0.015), 0.62
    ),
]


def test_sentences_start_with_what_mattered():
    lr_sentence, alpha_sentence, k_sentence, hint = describe_search({"ea-hfa": EFFECTS})
    assert "plantlab sweep --extend" in hint

    assert "0.003 scored 4.0 F1 points (2.5 to 5.5) above 0.009" in lr_sentence
    assert "62%" in lr_sentence
    assert "alpha made no measurable difference between 0.02 and 1" in alpha_sentence
    assert k_sentence == "ea-hfa: too few trials to tell whether k matters."


def test_table_has_each_interval_in_points():
    csv_text = create_effects_table("ea-hfa", EFFECTS, "effects").to_csv()

    table = pd.read_csv(io.StringIO(csv_text), index_col=0)

    assert table.loc["alpha", ["Effect", "From", "To"]].tolist() == [0.2, -0.8, 1.2]
    assert table.loc["k", ["Importance %", "Effect"]].isna().all()
