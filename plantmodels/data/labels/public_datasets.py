"""The class names of PlantVillage, PlantDoc and AI Challenger, and how they correspond."""

from plantmodels.data.labels.names import normalize_name, split_words

SPIDER_MITES = "Tomato___Spider_mites Two-spotted_spider_mite"
LEAF_CURL = "Tomato___Tomato_Yellow_Leaf_Curl_Virus"
# PlantVillage's name for each PlantDoc class
PLANTDOC_CLASS_MAP = {
    "Apple Scab Leaf": "Apple___Apple_scab",
    "Apple leaf": "Apple___healthy",
    "Apple rust leaf": "Apple___Cedar_apple_rust",
    "Bell_pepper leaf": "Pepper,_bell___healthy",
    "Bell_pepper leaf spot": "Pepper,_bell___Bacterial_spot",
    "Blueberry leaf": "Blueberry___healthy",
    "Cherry leaf": "Cherry_(including_sour)___healthy",
    "Corn Gray leaf spot": "Corn_(maize)___Cercospora_leaf_spot Gray_leaf_spot",
    "Corn leaf blight": "Corn_(maize)___Northern_Leaf_Blight",
    "Corn rust leaf": "Corn_(maize)___Common_rust_",
    "Peach leaf": "Peach___healthy",
    "Potato leaf early blight": "Potato___Early_blight",
    "Potato leaf late blight": "Potato___Late_blight",
    "Raspberry leaf": "Raspberry___healthy",
    "Soyabean leaf": "Soybean___healthy",
    "Squash Powdery mildew leaf": "Squash___Powdery_mildew",
    "Strawberry leaf": "Strawberry___healthy",
    "Tomato Early blight leaf": "Tomato___Early_blight",
    "Tomato Septoria leaf spot": "Tomato___Septoria_leaf_spot",
    "Tomato leaf": "Tomato___healthy",
    "Tomato leaf bacterial spot": "Tomato___Bacterial_spot",
    "Tomato leaf late blight": "Tomato___Late_blight",
    "Tomato leaf mosaic virus": "Tomato___Tomato_mosaic_virus",
    "Tomato leaf yellow virus": LEAF_CURL,
    "Tomato mold leaf": "Tomato___Leaf_Mold",
    "Tomato two spotted spider mites leaf": SPIDER_MITES,
    "grape leaf": "Grape___healthy",
    "grape leaf black rot": "Grape___Black_rot",
}
# The EA-HFA paper merges each mild and severe pair, and drops bacterial spot (44 and 45).
AI_CHALLENGER_CLASS_MAP = {
    str(number): name
    for numbers, name in {
        (41,): "Tomato___healthy",
        (42, 43): "Tomato___Powdery_mildew",
        (46, 47): "Tomato___Early_blight",
        (48, 49): "Tomato___Late_blight",
        (50, 51): "Tomato___Leaf_Mold",
        (52, 53): "Tomato___Target_Spot",
        (54, 55): "Tomato___Septoria_leaf_spot",
        (56, 57): SPIDER_MITES,
        (58, 59): LEAF_CURL,
        (60,): "Tomato___Tomato_mosaic_virus",
    }.items()
    for number in numbers
}
_PLANTDOC_CLASSES_BY_KEY = {
    normalize_name(name): target for name, target in PLANTDOC_CLASS_MAP.items()
}


def translate_plantdoc_names(names: set[str], known_classes: set[str]) -> dict[str, str]:
    """Return the PlantVillage name for each of `names` that is a PlantDoc class.

    A name such as `Tomato leaf` means healthy only if `names` has one of PlantDoc's diseases, or
    `known_classes` has that healthy class.
    """
    translations = {
        name: _PLANTDOC_CLASSES_BY_KEY[normalize_name(name)]
        for name in names
        if normalize_name(name) in _PLANTDOC_CLASSES_BY_KEY
    }
    # Septoria has the same name in both datasets, so it is no evidence of PlantDoc.
    has_plantdoc_disease = any(
        normalize_name(name) != normalize_name(target) and split_words(target)[-1] != "healthy"
        for name, target in translations.items()
    )
    if has_plantdoc_disease:
        return translations
    known_keys = set(map(normalize_name, known_classes))
    return {
        name: target
        for name, target in translations.items()
        if normalize_name(target) in known_keys
    }


def is_plantdoc_healthy(name: str) -> bool:
    """Return whether `name` is one of PlantDoc's healthy classes, such as `Tomato leaf`."""
    return _PLANTDOC_CLASSES_BY_KEY.get(normalize_name(name), "").endswith("healthy")
