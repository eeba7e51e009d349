import zipfile

import numpy as np
import onnx_ir as ir
import pytest

import anygpu
from anygpu.cli.files import read_inputs, write_arrays

MEMBERS = {
    "../../y": "..%2F..%2Fy",
    "/head/y": "%2Fhead%2Fy",
    "a\\..\\..\\y": "a%5C..%5C..%5Cy",
    "C:y": "C%3Ay",
    "head/output:0": "head/output:0",
    "100%": "100%",
}


def test_a_name_that_is_a_path_stays_inside_the_archive_and_is_read_back(tmp_path):
    arrays = {name: np.array(number) for number, name in enumerate(MEMBERS)}
    write_arrays(path := tmp_path / "out.npz", arrays)
    with zipfile.ZipFile(path) as archive:
        assert archive.namelist() == [f"{member}.npy" for member in MEMBERS.values()]
    assert read_inputs(path, [ir.Value(name=name) for name in arrays]) == arrays


def test_two_outputs_never_share_a_member(tmp_path):
    with pytest.raises(anygpu.Error, match="'/y' has a name"):
        write_arrays(tmp_path / "out.npz", {"/y": np.zeros(1), "%2Fy": np.ones(1)})
