import random
from collections import Counter

import pytest

from berth_core.errors import InputError
from berth_core.model import GPU, PORTS
from berth_core.offers.offer_book import DuplicateOfferError, Offer, OfferBook


def ports_in(offers):
    return {port for offer in offers for first, last in offer.ports for port in range(first, last + 1)}


def test_what_is_reserved_never_expires_and_the_rest_is_usable_at_once():
    book = OfferBook(max_rejections=None)
    old = Offer("old", "h", 0, {"cpu": 2000}, ((8000, 8001),), ("0",))
    book.add([Offer("new", "h", 1, {"cpu": 2000}, ((8002, 8010),), ("1", "2")), old], 1)
    first = book.take("h", {"cpu": 3000, PORTS: 3, GPU: 1})
    assert (first.ports, first.gpus) == ((8000, 8001, 8002), ("0",))
    assert book.take("h", {"cpu": 1001}) is None
    second = book.take("h", {"cpu": 500, PORTS: 1, GPU: 1})
    assert (second.ports, second.gpus) == ((8003,), ("1",))
    assert book.reject_expired(122) == [Offer("new", "h", 1, {"cpu": 500}, ((8004, 8010),), ("2",))]
    assert not book.hosts


@pytest.mark.parametrize(
    ("bad", "error"),
    [
        (Offer("held", "h", 0, {}), DuplicateOfferError),
        (Offer("good", "h", 0, {}), DuplicateOfferError),
        (Offer("bad", "h", 0, {"cpu": -1}), InputError),
        (Offer("bad", "h", 0, {}, ((9, 8),)), InputError),
    ],
)
def test_one_bad_offer_keeps_out_all(bad, error):
    book = OfferBook()
    book.add([Offer("held", "h", 0, {"cpu": 1})], 0)
    with pytest.raises(error):
        book.add([Offer("good", "h", 0, {"cpu": 1}), bad], 0)
    assert list(book.offers) == ["held"]


@pytest.mark.parametrize("seed", range(20))
def test_taking_loses_nothing_and_hands_out_no_port_or_gpu_twice(seed):
    rng, book = random.Random(seed), OfferBook()
    offers = [
        Offer(f"o{n}", "h", rng.random(), {"cpu": rng.randrange(9)}, ((low, low + rng.randrange(6)),), (str(low % 4),))
        for n, low in enumerate(rng.choices(range(1, 20), k=5))
    ]
    book.add(offers, 1)
    cpu, ports, gpus = 0, Counter(), Counter()
    for _ in range(30):
        asked = {"cpu": rng.randrange(4), PORTS: rng.randrange(4), GPU: rng.randrange(2)}
        if taken := book.take("h", asked):
            assert (len(taken.ports), len(taken.gpus)) == (asked[PORTS], asked[GPU])
            cpu += asked["cpu"]
            ports.update(taken.ports)
            gpus.update(taken.gpus)
    rest = book.expire_all()
    assert cpu + sum(offer.amounts["cpu"] for offer in rest) == sum(offer.amounts["cpu"] for offer in offers)
    assert ports + Counter(ports_in(rest)) == Counter(ports_in(offers))
    assert gpus + Counter({gpu for each in rest for gpu in each.gpus}) == Counter({each.gpus[0] for each in offers})
