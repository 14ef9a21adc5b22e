"""Berth's pure logic: no I/O, no clock and no other package of ours."""
