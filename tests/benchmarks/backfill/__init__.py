"""How long jobs wait under Berth and under EASY backfill. Only `live` imports Berth; the rest run its command."""
