"""Annotation files shaped like those of public datasets and export tools."""

import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plantmodels.common.errors import PlantlabError
from plantmodels.data.labels.annotation_files import AnnotationFile, has_header
from plantmodels.data.labels.annotations import apply_label_file
from plantmodels.data.labels.paths import PathIndex
from plantmodels.data.labels.source_annotations import SourceAnnotations
from tests.support.annotations import encode_content, encode_workbook

CLASSES = ("healthy", "rust", "leaf scab")
ROW_COUNT = 24
NAMED_PATHS = [f"images/IMG_{4100 + index}.jpg" for index in range(ROW_COUNT)]
# In descending order, so that a row number names another row's photo.
NUMBERED_PATHS = [f"images/{ROW_COUNT - index}.jpg" for index in range(ROW_COUNT)]
MASK_PATHS = [path.replace("images", "masks").replace(".jpg", ".png") for path in NAMED_PATHS]
GBK_DATA = "file,label\na.jpg,番茄早疫病\n".encode("gbk")


def create_rows(paths):
    """Return the values that a row template can refer to."""
    rows = []
    for index, path in enumerate(paths):
        name = path.rpartition("/")[2]
        flags = [int(index % 3 == position) for position in range(3)]
        rows.append(
            {
                "index": index,
                "number": index + 1,
                "path": path,
                "name": name,
                "stem": name.rpartition(".")[0],
                "label": CLASSES[index % 3],
                "code": index % 3,
                "flags": ",".join(map(str, flags)),
                "booleans": ",".join(str(bool(flag)).upper() for flag in flags),
                "marks": ",".join("x" * flag for flag in flags),
                "odd": index % 2,
                "even": 1 - index % 2,
                "rare": int(index % 8 == 0),
            }
        )
    return rows


def render_text(header, template, paths):
    lines = [template.format(**row) for row in create_rows(paths)]
    return "\n".join([header, *lines] if header else lines) + "\n"


def read_labels(content, paths, name="labels.csv", **options):
    data = encode_content(content)
    return apply_label_file(
        SourceAnnotations(), AnnotationFile(name, data, **options), PathIndex(paths)
    )


def get_expected_labels(paths, key="label"):
    return {row["path"]: str(row[key]) for row in create_rows(paths)}


@pytest.mark.parametrize("paths", [NAMED_PATHS, NUMBERED_PATHS], ids=["named", "numbered"])
@pytest.mark.parametrize(
    ("header", "template"),
    [
        ("image_id,healthy,rust,leaf scab", "{stem},{flags}"),
        ("filename, healthy, rust, leaf scab, Unlabeled", "{name},{flags}, 0"),
        ("image,healthy,rust,leaf scab", "{name},{booleans}"),
        ("image,healthy,rust,leaf scab,notes", "{name},{marks},wet {odd}"),
        (",image,healthy,rust,leaf scab,fold", "{index},{name},{flags},{code}"),
        ("image,label,healthy,rust,leaf scab", "{name},{label},{flags}"),
        ("image,label,blurry,verified", "{name},{label},{rare},{odd}"),
        ("image,disease,sprayed,irrigated", "{name},{label},{rare},{odd}"),
        ("image,label,is_valid,checked", "{name},{label},False,True"),
        ("image,labels", "{name},{label}"),
        ("image,labels", "{name},\"['{label}']\""),
        ("image_id,label,variety,age", "{name},{label},ADT45,{number}"),
        (",id,label", "{index},{stem},{label}"),
        ("Unnamed: 0,Unnamed: 0.1,image_id,kind", "{index},{number},{stem},{label}"),
        ("id,label,severity", "{stem}.0,{label},{code}"),
        ("task,image,label", "{number},{name},{label}"),
        ("0,1", "{name},{label}"),
        (",label", "{name},{label}"),
        ('"","file","kind"', '"{number}","{name}","{label}"'),
        ('"file" "kind"', '"{number}" "{name}" "{label}"'),
        ("filename,filepath,class", "{name},/content/data/{path},{label}"),
        ("image,label", "https://example.org/{path}?token=a%2Fb,{label}"),
        ("filename,width,height,class,xmin,ymin", "{name},640,480,{label},{number},{index}"),
        (
            "annotation_id,annotator,choice,created_at,id,image,lead_time",
            "{number},1,{label},2024-01-01T10:00:00Z,{number},/data/upload/1/0a1b2c3d-{name},2.5",
        ),
        (
            "image,id,annotator,sentiment",
            "/data/local-files/?d=my%20data/{path},{number},1,{label}",
        ),
        ("", "{path} {label}"),
        ("file label", "{name}   {label}"),
        ("", "{name}\t{label}"),
        ("sep=;\nfile;label", "{name};{label}"),
    ],
)
def test_layout_is_read(header, template, paths):
    if "{stem}.0" in template and paths is NAMED_PATHS:
        template = template.replace(".0", "")
    assert read_labels(render_text(header, template, paths), paths) == get_expected_labels(paths)


@pytest.mark.parametrize("template", ["{name} {code}", "{stem} {code}", "{code} {path}"])
def test_space_separated_class_numbers_are_read(template):
    labels = read_labels(render_text("", template, NAMED_PATHS), NAMED_PATHS, "train.txt")
    assert labels == get_expected_labels(NAMED_PATHS, "code")


def test_space_separated_paths_may_contain_spaces_and_commas():
    paths = [f"Pepper, bell/leaf {index}.JPG" for index in range(6)]
    labels = read_labels(render_text("", "{path} {code}", paths), paths, "train.txt")
    assert labels == get_expected_labels(paths, "code")


@pytest.mark.parametrize(
    ("header", "template"),
    [
        (
            "Name,Index,Disease,Label file,URL",
            "{name},{code},{label},{stem}.png,http://x/{index}.jpg",
        ),
        ("mask_path,image_path,class", "masks/{stem}.png,{path},{label}"),
        ("image,class", "{name},{label}"),
        ("image,class", "{stem},{label}"),
    ],
)
def test_masks_never_replace_absent_images(header, template):
    labels = read_labels(
        render_text(header, template, NAMED_PATHS), [*NAMED_PATHS[:10], *MASK_PATHS]
    )
    assert labels == get_expected_labels(NAMED_PATHS[:10])


@pytest.mark.parametrize("present_slice", [slice(0, 3), slice(12, None)])
def test_small_integer_columns_are_not_file_names(present_slice):
    header = "id,stress,miner,rust,phoma,severity"
    text = render_text(header, "{stem},{code},{flags},{odd}", NUMBERED_PATHS)
    expected = dict(list(get_expected_labels(NUMBERED_PATHS, "code").items())[present_slice])
    assert read_labels(text, expected, value_column="stress") == expected


@pytest.mark.parametrize(
    ("header", "template", "error_pattern", "options"),
    [
        ("id,image,label", "{number},x-{name},{label}", "'image' names no image", None),
        ("n,ref,label", "{number},{stem},{label}", "--file-column", {"file_column": "ref"}),
        ("", "{number},{stem},{label}", "--file-column", {"file_column": "2", "value_column": "3"}),
        (
            "before,after,label",
            "{name},{number}.jpg,{label}",
            "--file-column",
            {"file_column": "Before"},
        ),
        ("No.,Sample,label", "{number},{stem},{label}", "--file-column", {"file_column": "Sample"}),
        ("mask,label", "{name},{label}", "masks", {"file_column": "mask"}),
        ("id,kind,a,b,c", "{stem},{label},{flags}", "0/1 columns", {"value_column": "kind"}),
        ("id,kind,a,b", "{stem},{label},{rare},{odd}", "0/1 columns", {"value_column": "kind"}),
        (
            "image,category,healthy,rust,leaf scab",
            "{name},crop {odd},{flags}",
            "0/1 columns",
            {"value_column": "healthy,rust,leaf scab"},
        ),
        (
            "image,tomato,potato,healthy,rust,leaf scab",
            "{name},{odd},{even},{flags}",
            "more than one property",
            {"value_column": "healthy, rust, leaf scab"},
        ),
        ("image,healthy,rust,leaf scab,blurry", "{name},{flags},{rare}", "more than one", None),
        ("image,healthy,disease,pest", "{name},{flags}", "0/1 columns", None),
        (
            "image,label,choice",
            "{name},x,{label}",
            "'label' or 'choice'",
            {"value_column": "choice"},
        ),
        ("", "{name} {code} {odd}", "--label-column", None),
        ("", "{number} {path}", "no column of classes", None),
        ("image,label", "{name},masks/{stem}.png", "no column of classes", None),
        ("path,label,domain", "{name},,field", "'label' is empty", None),
        ("image,label", '{name},"[{{""x"": 1}}]"', "Line 2 .* regions", None),
        ("image,label", "{name},Pepper, bell", "Line 2 .* 3 cells", None),
        ("image,label,split,Split", "{name},{label},train,test", "could be the split", None),
        ('<?xml version="1.0"?>', '<image name="{name}"/>', "XML", None),
    ],
)
def test_ambiguous_layout_is_rejected_until_a_column_is_named(
    header, template, error_pattern, options
):
    text = render_text(header, template, NUMBERED_PATHS)
    with pytest.raises(PlantlabError, match=error_pattern):
        read_labels(text, NUMBERED_PATHS)
    if options:
        assert read_labels(text, NUMBERED_PATHS, **options) == get_expected_labels(NUMBERED_PATHS)


def test_invalid_flag_is_named():
    text = render_text("image,healthy,rust,leaf scab", "{name},{flags}", NAMED_PATHS)
    with pytest.raises(PlantlabError, match="'rust' contains '#REF!'"):
        read_labels(text.replace("0,1,0", "0,#REF!,0", 1), NAMED_PATHS)


def test_image_with_two_flags_has_both_classes():
    text = (
        render_text("image,healthy,rust,leaf scab", "{name},{flags}", NAMED_PATHS)
        + "both.jpg,0,1,1\n"
    )
    assert read_labels(text, [*NAMED_PATHS, "both.jpg"])["both.jpg"] == "rust;leaf scab"


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.sets(st.integers(0, ROW_COUNT - 1), min_size=1, max_size=3),
    st.sampled_from(",;\t"),
    st.sampled_from([0, 1]),
    st.sampled_from([1, -1]),
)
def test_unclosed_quote_is_rejected_with_its_line(row_indices, delimiter, column_index, order):
    rows = [[row["name"], row["label"]] for row in create_rows(NAMED_PATHS)]
    for row_index in row_indices:
        rows[row_index][column_index] = f'"{rows[row_index][column_index]}'
    text = "\n".join(delimiter.join(row[::order]) for row in [["file", "label"], *rows])
    with pytest.raises(PlantlabError, match=r"Line (\d+) .* unclosed quote") as error:
        read_labels(text, NAMED_PATHS)
    assert int(error.value.args[0].split()[1]) - 2 in row_indices
    assert has_header(AnnotationFile("labels.csv", text.encode()), "label")


def test_quoted_cell_may_span_lines():
    text = io.StringIO()
    rows = ([row["name"], row["label"], 'wet,\n2" lesion, old'] for row in create_rows(NAMED_PATHS))
    csv.writer(text).writerows([["file", "label", "notes"], *rows])
    assert read_labels(text.getvalue(), NAMED_PATHS) == get_expected_labels(NAMED_PATHS)


def create_label_studio_task(row, label=None):
    def create_annotation(choice, was_cancelled=False):
        result = {"type": "choices", "from_name": "state", "value": {"choices": [choice]}}
        return {"was_cancelled": was_cancelled, "result": [result]}

    return {
        "id": row["number"],
        "data": {"image": f"/data/upload/3/0a1b2c3d-{row['name']}"},
        "annotations": [create_annotation(label or row["label"]), create_annotation("x", True)],
        "predictions": [create_annotation("predicted")],
    }


@pytest.mark.parametrize(
    "serialize",
    [
        lambda rows: json.dumps(list(map(create_label_studio_task, rows)), indent=2),
        lambda rows: json.dumps(
            [{"image": row["name"], "id": row["number"], "choice": row["label"]} for row in rows]
        ),
        lambda rows: json.dumps(
            [{"img": row["name"], "c": {"choices": [row["label"]]}} for row in rows]
        ),
        lambda rows: "\r\n\n".join(
            json.dumps({"file_name": row["name"], "label": row["label"]}) for row in rows
        ),
        lambda rows: json.dumps({row["name"]: row["label"] for row in rows}),
        lambda rows: json.dumps(
            {
                "v": 1,
                "items": [
                    {"image": {"path": row["path"]}, "labels": [row["label"]]} for row in rows
                ],
            }
        ),
        lambda rows: json.dumps(
            {
                "images": [{"id": row["number"], "file_name": row["name"]} for row in rows],
                "annotations": [
                    {"image_id": row["number"], "category_id": row["code"]} for row in rows
                ],
                "categories": [{"id": code, "name": name} for code, name in enumerate(CLASSES)],
            }
        ),
    ],
)
def test_json_layout_is_read(serialize):
    text = serialize(create_rows(NUMBERED_PATHS))
    assert read_labels(text, NUMBERED_PATHS, "export.json") == get_expected_labels(NUMBERED_PATHS)


def test_label_studio_disagreement_and_unlabeled_task_are_rejected():
    paths = ["a/leaf (1).jpg", "a/b.jpg", "a/c.jpg"]
    rows = create_rows(["leaf_1.jpg", "b.jpg", "c.jpg"])
    tasks = list(map(create_label_studio_task, rows))
    tasks[1]["annotations"] += create_label_studio_task(rows[1], "mildew")["annotations"]
    tasks[2]["annotations"] = []
    annotations = SourceAnnotations()
    labels = apply_label_file(
        annotations, AnnotationFile("a.json", json.dumps(tasks).encode()), PathIndex(paths)
    )
    assert labels == {paths[0]: "healthy"}
    assert annotations.rejected_files.keys() == set(paths[1:])


@pytest.mark.parametrize(
    ("text", "error_pattern"),
    [
        ('[{"data": {"image": "1.jpg"}, "annotations": []}]', "no submitted choices"),
        ('[{"data": {"image": "1.jpg"}, "annotations": [3]}]', "malformed"),
        ('{"file": "1.jpg", "label": "a"}\n{"file": "2.jp', "line 2"),
        ('{"images": [{}], "annotations": [], "categories": []}', "COCO"),
        ('{"0": "rust"}', "one object per image"),
    ],
)
def test_unusable_json_is_rejected(text, error_pattern):
    with pytest.raises(PlantlabError, match=error_pattern):
        read_labels(text, NUMBERED_PATHS, "export.jsonl")


def test_counts_on_a_summary_tab_are_not_file_names():
    image_rows = [[row["stem"], row["label"]] for row in create_rows(NUMBERED_PATHS)]
    data = encode_workbook(
        {
            "Summary": [["class", "count"], ["healthy", 8], ["rust", 7]],
            "Images": [["photo", "class"], *image_rows],
        }
    )
    assert read_labels(data, NUMBERED_PATHS, "a.xlsx") == get_expected_labels(NUMBERED_PATHS)


def test_image_listed_in_two_splits_stays_held_out():
    annotations = SourceAnnotations()
    file = AnnotationFile("a.csv", b"file,label,split\na.jpg,rust,test\na.jpg,rust,train\n")
    apply_label_file(annotations, file, PathIndex(["a.jpg"]))
    assert annotations.supplied_splits == {"a.jpg": "test"}


@pytest.mark.parametrize(
    ("classes", "encoding"),
    [
        (["Rust ≥50%", "Rust <50%"], "utf-8"),
        (["Khỏe mạnh", "Đạo ôn"], "utf-16"),
        (["晚疫病", "早疫病", "健康"], "gbk"),
        (["うどんこ病", "疫病", "健全"], "cp932"),
        (["Mączniak", "Zdrowy liść", "Plamistość"], "cp1250"),
        (["Sağlıklı", "Yaprak küfü"], "cp1254"),  # noqa: RUF001
        (["Oïdium", "Nécrose légère", "Sain"], "cp1252"),
        (["Tizón temprano", "Roña", "Sano"], "cp1252"),
        (["Krautfäule", "Dürrflecken", "Gesund"], "cp1252"),
        (["Фитофтороз", "Мучнистая гниль", "Здоровый"], "cp1251"),
    ],
)
def test_encoding_is_detected(classes, encoding):
    expected = {path: classes[index % len(classes)] for index, path in enumerate(NAMED_PATHS[:12])}
    text = "file;label\r\n" + "".join(f"{path};{label}\r\n" for path, label in expected.items())
    assert read_labels(text.encode(encoding), expected) == expected


def test_encoding_option_overrides_detection():
    assert read_labels(GBK_DATA, ["a.jpg"], encoding="gbk") == {"a.jpg": "番茄早疫病"}


@pytest.mark.parametrize("encoding", ["utf-8", "klingon"])
def test_wrong_or_unknown_encoding_raises(encoding):
    with pytest.raises(PlantlabError, match=encoding):
        read_labels(GBK_DATA, ["a.jpg"], encoding=encoding)
