"""The published schema alone, in a full implementation of JSON Schema."""

import json
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

ROOT = Path(__file__).parents[2]
SCHEMA = json.loads((ROOT / "schema/binsparse.schema.json").read_text())
VALIDATOR = Draft202012Validator(SCHEMA)
# The rules that ask for no arithmetic and no arrays, and the cases of other rules that do not.
OF_FORM = {
    *["wrapper", "key-unknown", "key-missing", "version", "shape", "format-name", "format-custom"],
    *["level-form", "index-type", "value-type", "fill", "structure-name", "storage-shape"],
    *["transpose-twice", "quantization-form"],
    *["level_rank_named", "data_types_lacks_pointers", "data_types_scipy_names"],
    *["quantization_types_zeros", "quantization_types_nested", "quantization_block_nested_zero"],
    *["quantization_table_not_a_number", "quantization_alone_fill"],
}
FORMATS = SCHEMA["properties"]["binsparse"]["properties"]["format"]["enum"]


def cases(folder):
    paths = sorted((ROOT / "fixtures" / folder).glob("*.json"))
    return {path.stem: json.loads(path.read_text()) for path in paths}


def test_it_is_a_schema():
    Draft202012Validator.check_schema(SCHEMA)


def test_valid_cases_pass():
    valid = cases("valid")
    assert len(valid) > 200
    assert [name for name, case in valid.items() if not VALIDATOR.is_valid(case)] == []


def test_faults_of_form_are_refused():
    invalid = cases("invalid")
    names = {name: {name, case["expect"]["refused"]} & OF_FORM for name, case in invalid.items()}
    assert set().union(*names.values()) == OF_FORM
    assert [name for name in invalid if names[name] and VALIDATOR.is_valid(invalid[name])] == []


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "custom"])
def test_a_named_format_needs_its_rank_and_its_arrays(name):
    keys = cases("valid")[f"format_{name.lower()}"]["binsparse"]

    def passes(**changes):
        return VALIDATOR.is_valid({"binsparse": keys | changes})

    shape, types = keys["shape"], keys["data_types"]
    for wrong in [shape[1:], [*shape, 1]]:
        assert not passes(shape=wrong)
        assert not passes(storage_shape=wrong)
        assert passes(storage_shape=shape, shape=wrong)
    for array in types:
        assert not passes(data_types={key: types[key] for key in types if key != array})
    assert not passes(fill=True)
    assert passes(fill=True, data_types=types | {"fill_value": "int16"})
