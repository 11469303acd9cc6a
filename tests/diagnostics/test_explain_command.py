import ctypes
import json

from vendor_layers import cli
from vendor_layers.diagnostics import report


def test_what_a_plug_in_prints_from_c_stays_out_of_the_json(capfd, monkeypatch):
    def explain(original=report.explain):
        ctypes.CDLL(None).puts(b"loading the plug-in")
        return original()

    monkeypatch.setattr(report, "explain", explain)
    assert cli.main(["explain", "--json"]) == 0
    output, error = capfd.readouterr()
    assert json.loads(output)["device"] == "cpu" and "loading the plug-in" in error
