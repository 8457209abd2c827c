"""Readable class names, and the crops in them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plantmodels.data.labels.display_names import create_display_names, is_disease


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Tomato__Tomato_YellowLeaf__Curl_Virus", "Tomato: yellow leaf curl virus"),
        ("Corn_(maize)___Common_rust_", "Corn (maize): common rust"),
        ("Pepper__bell___Bacterial_spot", "Pepper bell: bacterial spot"),
        ("Pepper,_bell___Bacterial_spot", "Bell pepper: bacterial spot"),
        ("Bell_pepper leaf spot", "Bell pepper: leaf spot"),
        ("Quinoa___downy_mildew", "Quinoa: downy mildew"),
        ("cassava - CMD", "Cassava: CMD"),
        ("tomatoEarlyBlight", "Tomato: early blight"),
        ("pearl_millet_blast", "Pearl millet blast"),
        ("cbsd", "cbsd"),
        ("番茄早疫病", "番茄早疫病"),
    ],
)
def test_name_is_readable(name, expected):
    assert create_display_names([name], [])[name].text == expected


def test_bare_leaf_is_called_healthy_only_if_it_is():
    names = create_display_names(
        ["Tomato leaf", "grape leaf", "healthy"], ["Tomato leaf", "healthy"]
    )

    assert list(names.values()) == [
        ("Tomato: healthy", "Tomato"),
        ("Grape: leaf", "Grape"),
        ("healthy", ""),
    ]


def test_disease_named_after_a_crop_is_no_crop():
    names = create_display_names(["orange_rust", "red_rot", "healthy"], ["healthy"])

    assert names["orange_rust"] == ("Orange rust", "")


def test_background_class_is_no_disease_and_needs_no_crop():
    names = create_display_names(["Apple___Black_rot", "Background_without_leaves"], [])

    assert [name.crop for name in names.values()] == ["Apple", ""]
    assert [is_disease(name, []) for name in names] == [True, False]


@given(
    st.lists(
        st.lists(st.sampled_from(["Tea", "tea", "_", "___", " ", "Rot"]), min_size=1).map("".join),
        unique=True,
    )
)
def test_names_stay_distinct(classes):
    texts = [name.text for name in create_display_names(classes, classes[:1]).values()]

    assert len(set(filter(None, texts))) == len(classes)
