"""Runs cases on ranks, one at a time as the first process asks. Only the ranks import Paddle.

`rank_pool` and `mailbox` serve both the conformance kit and the pytest plug-in behind
`@pytest.mark.ranks`, whose ranks run pytest themselves.
"""
