"""Random event tables, and what plain pandas makes of them."""

import numpy as np
import pandas as pd

ENTITY = ["shop.id", "the `user`"]
VALUES = ["item name", "spend"]
ZONE = "America/New_York"
DAY = pd.Timedelta(days=1)
KINDS = ["zoned", "unzoned", "date", "large", "float"]


def times_of(kind, steps):
    """Return times about six hours apart, around a night in which New York's clocks change."""
    if kind == "large":
        return pd.Series(2**62 + steps)
    if kind == "float":
        return pd.Series(steps / 4 - 3)
    start = pd.Timestamp("2026-03-01 02:30:00.000001")
    times = pd.Series(start + pd.to_timedelta(6 * steps, "h"))
    if kind == "date":
        return times.dt.date
    if kind == "zoned":
        return times.dt.tz_localize("UTC").dt.tz_convert(ZONE)
    return times


def tables(kind, seed):
    """Return unsorted events with many equal times, and rows with duplicates and new entities."""
    random = np.random.default_rng(seed)

    def keys(count, users, time):
        ids = [random.choice(["é", "z"], count), 2**60 + random.integers(users, size=count)]
        table = pd.DataFrame(dict(zip(ENTITY, ids, strict=True)))
        table[time] = times_of(kind, random.integers(60, size=count))
        return table

    events = keys(150, 3, "time")
    events["item name"] = random.choice(np.array(["b", "a", "Ü", None]), 150)
    events["spend"] = random.choice([-1.5, 0.25, 8.0, np.nan], 150)
    rows = keys(30, 4, "as.of").assign(number=range(30))
    return events, pd.concat([rows, rows[:3]])


def own_events(events, row):
    own = events[(events[ENTITY[0]] == row[ENTITY[0]]) & (events[ENTITY[1]] == row[ENTITY[1]])]
    return own.sort_values(["time", *VALUES], na_position="first")


def history(events, row, as_of, length):
    own = own_events(events, row)
    found = []
    for event in own[own.time < as_of].tail(length).to_dict("records"):
        age = as_of - event["time"]
        if not isinstance(age, int | float):
            age = (age // pd.Timedelta(microseconds=1).to_pytimedelta()) / 86_400e6
        held = {name: None if pd.isna(event[name]) else event[name] for name in VALUES}
        found.append({**held, "age": age})
    return found


def histories(events, rows, length):
    return [history(events, row, row["as.of"], length) for row in rows.to_dict("records")]


def cutoffs_of(kind):
    """Return the cut-offs for every two days or every 8, and that step."""
    if kind == "large":
        return [2**62 + 8 * step for step in range(-2, 12)], 8
    if kind == "float":
        return [2.0 * step for step in range(-4, 12)], 2
    days = pd.date_range("2026-02-24", periods=14, freq="2D", tz=ZONE if kind == "zoned" else None)
    assert (days[0].date() - pd.Timestamp("1970-01-05").date()).days % 2 == 0
    return list(days.date if kind == "date" else days), "2D"


def examples(events, kind, how, active, length):
    """Return the examples with a horizon of two steps, and an active period of one if asked."""
    cutoffs, _ = cutoffs_of(kind)
    covered = events.time.max()
    if kind in ("date", "large"):
        covered += DAY.to_pytimedelta() if kind == "date" else 1
    found = []
    for row in events[ENTITY].drop_duplicates().sort_values(ENTITY).to_dict("records"):
        own = own_events(events, row)
        for start, cutoff, end in zip(cutoffs, cutoffs[1:], cutoffs[3:], strict=False):
            past = own[own.time < cutoff]
            if active:
                past = past[past.time >= start]
            if end > covered or past.empty:
                continue
            spend = own.spend[(own.time >= cutoff) & (own.time < end)]
            counts = {"any": int(len(spend) > 0), "count": len(spend)}
            label = counts[how] if how in counts else spend.agg(how)
            made = {"cutoff": cutoff, "history": history(events, row, cutoff, length)}
            found.append({**row, **made, "label": None if pd.isna(label) else label})
    return found
