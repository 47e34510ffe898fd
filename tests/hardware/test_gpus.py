import pytest

from te_cgemm._src.hardware.devices import take_alone
from te_cgemm._src.hardware.gpus import Claim, assign, has_nvlink, visible_gpus
from te_cgemm.errors import UsageError

FOUR = ["a", "b", "c", "d"]


@pytest.mark.parametrize(
    ("claims", "expected"),
    [
        ([Claim("h", FOUR)] * 3, [[0], [1], [2]]),
        ([Claim("h", [name]) for name in FOUR], [[0]] * 4),
        ([Claim("h", FOUR, count=2)] * 2, [[0, 1], [2, 3]]),
        ([Claim("h", FOUR), Claim("i", FOUR)], [[0, 1, 2, 3]] * 2),
        ([Claim("h", FOUR), Claim("i", FOUR)] * 2, [[0], [0], [1], [1]]),
        ([Claim("h", FOUR, ids=[3]), Claim("h", FOUR, ids=[1])], [[3], [1]]),
        ([Claim("h", ["a"], share=True)] * 2, [[0], [0]]),
    ],
    ids=["sees_all", "sees_its_own", "two_each", "one_rank_a_host", "round_robin", "by_id", "shared"],
)
def test_gpu_assignment(claims, expected):
    assert assign(claims) == expected


@pytest.mark.parametrize(
    ("claims", "message"),
    [
        ([Claim("h", FOUR)] * 5, "more ranks than GPUs: rank 4"),
        ([Claim("h", FOUR, ids=[0])] * 2, "Ranks 0 and 1 on h would both use a"),
        ([Claim("h", ["a", "b"]), Claim("h", ["b", "c"])], "both use b"),
    ],
)
def test_a_gpu_is_never_taken_twice(claims, message):
    with pytest.raises(UsageError, match=message):
        assign(claims)


@pytest.mark.parametrize(
    ("mask", "expected"),
    [("", []), ("1", ["GPU-bb"]), ("1, 0", ["GPU-bb", "GPU-aa"]), ("0,-1,1", ["GPU-aa"]), ("GPU-b", ["GPU-bb"])],
)
def test_cuda_visible_devices(mask, expected, monkeypatch):
    monkeypatch.setattr(
        "te_cgemm._src.hardware.gpus._nvidia_smi", lambda _: "GPU 0: X (UUID: GPU-aa)\nGPU 1: X (UUID: GPU-bb)\n"
    )
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", mask)
    assert visible_gpus() == expected


@pytest.mark.parametrize(
    ("rows", "expected"),
    [([" X NV18", "NV18 X "], True), ([" X NV12 SYS", "NV12 X SYS", "SYS SYS X "], False), ([" X "], False)],
    ids=["switch", "bridge", "alone"],
)
def test_nvlink_must_join_every_pair(monkeypatch, rows, expected):
    table = "\tGPU0\tGPU1\tNIC0\n" + "".join(f"GPU{i}\t{row}\tPIX\t0-47\n" for i, row in enumerate(rows))
    monkeypatch.setattr(
        "te_cgemm._src.hardware.gpus._nvidia_smi", lambda *_: table + "  NV#  = Connection over # NVLinks\n"
    )
    assert has_nvlink() is expected


def test_without_nvidia_smi_the_device_files_count_and_explicit_ids_are_kept(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("te_cgemm._src.hardware.gpus._nvidia_smi", lambda *_: "")
    monkeypatch.setattr("glob.glob", lambda _: ["/dev/nvidia5", "/dev/nvidia4"])
    assert visible_gpus() == ["/dev/nvidia4", "/dev/nvidia5"]
    monkeypatch.setattr("glob.glob", lambda _: [])
    settings = {}
    monkeypatch.setattr("jax.config.update", settings.__setitem__)
    take_alone([3], None)
    assert settings["jax_cuda_visible_devices"] == "3"


def test_a_count_of_devices_that_is_no_number_is_refused(monkeypatch):
    monkeypatch.setenv("TE_CGEMM_DEVICES_PER_PROCESS", "two")
    with pytest.raises(UsageError, match="is 'two': set it to a whole number"):
        take_alone(None, None)
