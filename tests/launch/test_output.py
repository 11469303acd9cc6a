"""What the launcher shows of a rank's output."""

from vendor_layers.launch.output import RankOutput


def test_paddles_banner_is_hidden_though_it_is_read_in_pieces(tmp_path, capsys):
    output = RankOutput(tmp_path, 0, echo=True, is_ending=bool)
    banner = "WARNING: OMP_NUM_THREADS set to 2, not 1.", "\n", "PLEASE USE OMP_NUM_THREADS WISELY."
    for piece in ("before\n", *banner, "\n", "after"):
        with (tmp_path / "0.err").open("a") as file:
            file.write(piece)
        output.read()
    assert capsys.readouterr().err == "before\nafter"
