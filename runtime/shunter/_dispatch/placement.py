"""Which device runs a call, given where its operands are now.

The cost on a device is the wait for its queue, moving what is not current there, the kernel, and bringing the
result back, as far as such results have been needed on the host.

A one-off call and a loop want different answers, and which this is cannot be known. So an upload is charged in
full at first. Each call that would have been quicker with the operand already there credits it with the time lost,
and when the credit has paid for the upload the operand moves. That never costs more than twice the best in hindsight.
"""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shunter._backends.interface import Device, SeparateDevice
from shunter._dispatch.dispatcher import SWITCH_MARGIN
from shunter._memory.copies import Demand, copies_of, copy_on
from shunter._native import Storage


@dataclass(frozen=True, slots=True)
class Quote:
    device: Device
    kernel_seconds: float
    transfer_seconds: float  # with the wait for queues
    movable: tuple[tuple[Storage, float], ...]  # operands that could stay on the device, and their price to get there
    credit_seconds: float

    @property
    def seconds(self) -> float:
        return self.kernel_seconds + self.transfer_seconds - self.credit_seconds

    @property
    def resident_seconds(self) -> float:
        """If the operands were there already."""
        return self.kernel_seconds + self.transfer_seconds - sum(price for _, price in self.movable)


def rank_devices(
    kernel_seconds: Mapping[Device, float], operands: Sequence[Storage], result_bytes: int, demand: Demand
) -> list[Quote]:
    """The cheapest first; on a near tie, the first given."""
    storages = list({id(storage): storage for storage in operands}.values())
    quotes = [_quote(device, seconds, storages, result_bytes, demand) for device, seconds in kernel_seconds.items()]
    return sorted(quotes, key=lambda quote: quote.seconds * (1 - SWITCH_MARGIN * (quote is quotes[0])))


def _quote(device: Device, kernel_seconds: float, storages: list[Storage], result_bytes: int, demand: Demand) -> Quote:
    seconds = credit = ready_at = 0.0
    movable = []
    if isinstance(device, SeparateDevice):
        ready_at = device.card.busy_until
        seconds = _share_read(device, storages, result_bytes, demand) * device.links[1].seconds_for(result_bytes)
    for storage in storages:
        if copy_on(storage, device):
            continue
        price = device.links[0].seconds_for(storage.size) if isinstance(device, SeparateDevice) else 0.0
        if not storage.is_on_host and (copies := copies_of(storage)):
            price += copies[0].device.links[1].seconds_for(storage.size)
            ready_at = max(ready_at, copies[0].device.card.busy_until)
        seconds += price
        if price and not storage.shared:
            movable.append((storage, price))
            credit += min(price, (storage.credit or {}).get(device, 0.0))
    return Quote(device, kernel_seconds, seconds + max(0.0, ready_at - time.monotonic()), tuple(movable), credit)


def _share_read(device: SeparateDevice, storages: list[Storage], result_bytes: int, demand: Demand) -> float:
    """The chance that the host will need the result.

    It is learnt only from results that are made on a card, so a call that a cautious guess keeps off the card would
    stay off it. Where leaving the card would download at least as much, the guess is therefore that the result stays.
    If that is wrong, it costs one download, which is no more than the host would have paid.
    """
    only_there = sum(storage.size for storage in storages if not storage.is_on_host and copy_on(storage, device))
    if only_there < max(1, result_bytes):
        return demand.share
    return min(1.0, demand.reads / max(1, demand.results))


def add_regret(chosen: Quote, quotes: Sequence[Quote]) -> bool:
    """Says whether any other device would have been quicker with the operands there."""
    regretted = False
    for quote in quotes:
        lost = chosen.resident_seconds - quote.resident_seconds
        if quote is not chosen and lost > 0:
            regretted = True
            total = sum(price for _, price in quote.movable)
            for storage, price in quote.movable:
                credit = storage.credit or {}
                storage.credit = {**credit, quote.device: credit.get(quote.device, 0.0) + lost * price / total}
    return regretted
