"""A written folder keeps its permissions, and takes in no file from elsewhere."""

import os
import stat
import struct
import sys

import numpy as np
import pytest
from checkpoint_files import refusal, succeeds
from paddle import nn
from safetensors.numpy import save_file

from vendor_layers import checkpoint
from vendor_layers.checkpoint.formats import permissions
from vendor_layers.errors import CheckpointError

ACL = "system.posix_acl_access"
GROUP = 4321 if os.geteuid() == 0 else max([os.getegid(), *os.getgroups()])


def model():
    return nn.Sequential(("fc", nn.Linear(4, 6, bias_attr=False)))


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def like(tmp_path):
    (folder := tmp_path / "like").mkdir()
    weights = {"fc.weight": np.zeros([6, 4], "float32")}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text("{}")
    return folder


@pytest.fixture(params=["save", "export", "reshard", "files"])
def write(request, like, tmp_path):
    def files(folder):
        with permissions.replacing_files(folder) as staging:
            (staging / "adapter_model.safetensors").touch()

    checkpoint.save(source := tmp_path / "source", model())
    degrees = iter(range(1, 9))
    return {
        "save": lambda to: checkpoint.save(to, model()),
        "export": lambda to: checkpoint.export(to, model(), like, progress=False),
        "reshard": lambda to: succeeds("reshard", source, to, "--degree", next(degrees), "--force"),
        "files": files,
    }[request.param]


def test_a_new_folder_follows_the_umask(write, tmp_path):
    write(folder := tmp_path / "out")
    for path in (folder, *folder.rglob("*")):
        assert mode(path) == (0o755 if path.is_dir() else 0o644)


def test_a_groups_folder_stays_the_groups(write, tmp_path):
    (folder := tmp_path / "out").mkdir()
    os.chown(folder, -1, GROUP)
    folder.chmod(0o2770)
    for _ in range(2):
        write(folder)
        assert mode(folder) == 0o2770
        assert {path.stat().st_gid for path in (folder, *folder.rglob("*"))} == {GROUP}


@pytest.mark.parametrize("is_folder_private", [True, False])
def test_private_weights_are_never_open_to_others(write, tmp_path, is_folder_private):
    def is_open(file):
        folders = [path for path in file.parents if path.is_relative_to(root)]
        return mode(file) & stat.S_IROTH and all(mode(path) & stat.S_IXOTH for path in folders)

    def watch(frame, event, function):
        if event == "c_return" and function.__name__ in ("fsync", "chmod", "rename", "replace"):
            seen.extend(bool(is_open(file)) for file in root.rglob("*.safetensors"))

    root, seen = tmp_path / "root", []
    write(folder := root / "out")
    for path in [folder] if is_folder_private else [p for p in folder.rglob("*") if p.is_file()]:
        path.chmod(mode(path) & 0o700)
    sys.setprofile(watch)
    try:
        write(folder)
    finally:
        sys.setprofile(None)
    assert set(seen) == {False}
    assert not any(is_open(path) for path in folder.rglob("*") if path.is_file())
    assert mode(folder) == (0o700 if is_folder_private else 0o755)


def test_an_access_control_list_is_kept(write, tmp_path):
    (folder := tmp_path / "out").mkdir()
    # The owner has all rights, user 1234 may read, and the group and others have none.
    entries = [(1, 7, -1), (2, 5, 1234), (4, 0, -1), (16, 5, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(folder, ACL, acl)
    except OSError:
        pytest.skip("this file system has no access control lists")
    write(folder)
    assert os.getxattr(folder, ACL) == acl


@pytest.mark.parametrize("link", ["notes.txt", "assets/deep/notes.txt", "assets"])
def test_a_link_out_of_the_source_is_not_followed(like, tmp_path, link):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "notes.txt").write_text("private")
    checkpoint.save(source := tmp_path / "source", model())
    for folder in (like, source):
        (folder / link).parent.mkdir(parents=True, exist_ok=True)
        (folder / link).symlink_to(elsewhere / "notes.txt" if "." in link else elsewhere)
    with pytest.raises(CheckpointError, match=f"{link} is a link that leads out"):
        checkpoint.export(tmp_path / "out", model(), like)
    assert "leads out" in refusal("reshard", source, tmp_path / "out", "--degree", 1)
    assert not list(tmp_path.glob("out*"))


def test_no_tensor_is_copied_through_a_link_out(like, tmp_path):
    save_file({"fc.weight": np.zeros([6, 4]), "other": np.ones(2)}, tmp_path / "private")
    (like / "model.safetensors").unlink()
    (like / "model.safetensors").symlink_to(tmp_path / "private")
    with pytest.raises(CheckpointError, match="leads out"):
        checkpoint.export(tmp_path / "out", model(), like, strict=False)


def test_links_within_the_source_and_into_its_cache_are_followed(like, tmp_path):
    repository = tmp_path / "hub/models--a--b"
    snapshot = repository / "snapshots/commit"
    for folder in (snapshot, repository / "blobs", tmp_path / "hub/blobs"):
        folder.mkdir(parents=True)
    (like / "config.json").rename(repository / "blobs/1")
    (like / "model.safetensors").rename(repository / "blobs/2")
    (tmp_path / "hub/blobs/3").write_text("tokens")
    (repository / "blobs/3").symlink_to("../../blobs/3")
    for blob, name in enumerate(["config.json", "model.safetensors", "tokenizer.json"], 1):
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    (snapshot / "vocab.json").symlink_to("tokenizer.json")
    checkpoint.export(out := tmp_path / "out", model(), snapshot)
    assert (out / "vocab.json").read_text() == "tokens"
    assert not any(path.is_symlink() for path in out.iterdir())
    (tmp_path / "token").touch()
    (snapshot / "README.md").symlink_to(tmp_path / "token")
    with pytest.raises(CheckpointError, match="leads out"):
        checkpoint.export(out, model(), snapshot)
