"""The pytest plug-in behind `@pytest.mark.ranks`. It imports Paddle only on the ranks.

The ranks of a launch run pytest themselves, one case at a time as the first process asks.
"""
