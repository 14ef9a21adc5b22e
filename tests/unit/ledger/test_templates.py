from berth_core.model import Template
from berth_ledger.jobs import templates
from tests.support.core import make_shape


def test_many_templates_are_each_stored_once(books):
    distinct = [Template(b'{"n":%d}' % number, make_shape(cpu=number + 1)) for number in range(250)]
    earlier = books.write(templates.store, templates.encode(distinct[::2]))
    ids = books.write(templates.store, templates.encode(distinct + distinct[:3]))
    assert ids[:250:2] == earlier
    assert ids[250:] == ids[:3]
    assert len(set(ids)) == 250
    stored = books.read(templates.TemplateCache().load, ids)
    assert [stored[each][:2] for each in ids[:250]] == [(each.pod, each.shape.encode()) for each in distinct]
