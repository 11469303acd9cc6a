"""Installs backends as a package would: through metadata in a folder on the path."""


def register(folder, **targets):
    metadata = folder / "plugins-1.0.dist-info"
    metadata.mkdir(exist_ok=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: plugins\nVersion: 1.0\n")
    lines = [f"{name} = {target}\n" for name, target in targets.items()]
    (metadata / "entry_points.txt").write_text("".join(["[vendor_layers.backends]\n", *lines]))
    return folder
