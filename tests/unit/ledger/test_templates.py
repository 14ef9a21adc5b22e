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


def test_a_template_that_is_removed_after_it_was_looked_up_is_stored_again(books):
    encoded = templates.encode([Template(b"%d" % number, make_shape(cpu=1)) for number in range(3)])
    first, second, third = books.write(templates.store, encoded)
    seen = books.read(templates.look_up, encoded)
    assert books.write(templates.store, seen) == [first, second, third]
    books.write(lambda each: each.execute("DELETE FROM templates WHERE id = ?", second))
    assert books.write(templates.store, seen) == [first, third + 1, third]
