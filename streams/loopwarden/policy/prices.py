"""What an event is charged: its own cost, else the policy's prices, else genai-prices."""

from decimal import Decimal
from functools import lru_cache
from typing import Literal

from loopwarden.model.clock import now_ms
from loopwarden.model.event import ESTIMATED, Event
from loopwarden.model.money import MAX_COST_USD, NANOS_PER_USD, to_nanos
from loopwarden.model.times import DAY, HOUR, MINUTE, to_datetime
from loopwarden.policy.price_list import MAX_CACHED_MODELS, Listing, find_listing, spellings
from loopwarden.policy.rates import Counts, Rates, counts_of
from loopwarden.policy.schema import Price, Settings

Doubt = Literal["no_price", "no_provider", "no_usage", "estimated"]

_PEAK_HOUR = 8 * HOUR
"""In UTC. No off-peak price of the list applies then."""
_LEAST_SECONDS = {("groq", "whisper-large-v3"): 10, ("groq", "whisper-large-v3-turbo"): 10}


def charge(event: Event, settings: Settings, arrival: int | None = None) -> tuple[int, bool]:
    """Nano-dollars, and whether they rest on a known price and on some usage.

    Prices are those at the event's time, else at its `arrival`, else today's at peak hours.
    """
    if event.cost_usd is not None:
        return to_nanos(event.cost_usd), True
    counts = counts_of(event)
    if counts is None:
        if event.kind != "llm_call" or event.failed or event.status == "cancelled":
            return 0, True
        rates, known = _rates(event, settings, arrival, {})
        return 0, known and rates.is_free
    rates, known = _rates(event, settings, arrival, counts)
    return min(rates.charge(counts), MAX_COST_USD * NANOS_PER_USD), known


def doubt(event: Event, nanos: int, priced: bool) -> Doubt | None:
    """Why what `charge` gave for a model's work may be wrong, if a person can do something."""
    if priced:
        is_estimate = nanos and event.kind == "llm_call" and ESTIMATED in (event.extra or ())
        return "estimated" if is_estimate else None
    if counts_of(event) is None:
        # With no model either, the sender doesn't report spend; and a recording can't be changed.
        return "no_usage" if event.model and not event.recorded else None
    return "no_provider" if find_listing(event.model or "", event.provider) else "no_price"


def is_priced_by_policy(model: str | None, provider: str | None, settings: Settings) -> bool:
    return _own_rates(model or "", provider, settings) is not None


def has_price(event: Event, settings: Settings) -> bool:
    return _rates(event, settings, 0, {})[1]


def _rates(
    event: Event, settings: Settings, arrival: int | None, counts: Counts
) -> tuple[Rates, bool]:
    model = event.model or ""
    if settings.prices and (own := _own_rates(model, event.provider, settings)):
        return own, True
    listing = find_listing(model, event.provider)
    if listing is None:
        fallback = settings.unpriced_model
        return _from_policy(Price(input=fallback.input, output=fallback.output)), False
    if seconds := counts.get("audio_seconds"):
        least = _LEAST_SECONDS.get((listing.provider.id, listing.model.id), 0)
        if seconds < least:
            counts["audio_seconds"] = counts["input_audio_seconds"] = least
    context = tuple(event.price_context.items()) if event.price_context else ()
    minute = 0
    if context or isinstance(listing.model.prices, list):
        ts = arrival if event.ts is None else event.ts
        minute = (_todays_peak() if ts is None else ts) // MINUTE
    return _listed_rates(listing, context, minute), listing.certain


def _todays_peak() -> int:
    return now_ms() // DAY * DAY + _PEAK_HOUR


@lru_cache(maxsize=MAX_CACHED_MODELS)
def _listed_rates(listing: Listing, context: tuple[tuple[str, str], ...], minute: int) -> Rates:
    # A provider that resells another's model doesn't offer that one's tiers.
    is_own = context and any(model is listing.model for model in listing.provider.models)
    prices = listing.model.get_prices(
        to_datetime(minute * MINUTE), dict(context) if is_own else None
    )
    return Rates(vars(prices))


@lru_cache(maxsize=MAX_CACHED_MODELS)
def _own_rates(model: str, provider: str | None, settings: Settings) -> Rates | None:
    own = {name.lower(): price for name, price in settings.prices.items()}
    names = spellings(model)
    for name in (*(f"{provider}/{name}" for name in names if provider), *names):
        if name in own:
            return _from_policy(own[name])
    return None


@lru_cache(maxsize=MAX_CACHED_MODELS)
def _from_policy(price: Price) -> Rates:
    prices = {
        "input_mtok": price.input,
        "output_mtok": price.output,
        "cache_read_mtok": price.cache_read,
        "cache_write_mtok": price.cache_write,
        "cache_write_1h_mtok": price.cache_write_1h,
        "web_searches_kcount": price.web_searches,
    }
    return Rates({key: Decimal(str(usd)) for key, usd in prices.items() if usd is not None})
