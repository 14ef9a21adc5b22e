"""Programs that every version of Berth runs, each printing JSON. They import nothing that a release lacks."""
