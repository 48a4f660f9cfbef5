"""GET /v1/usage"""

import csv
import io
import re
from datetime import UTC, date, datetime, timedelta
from functools import partial
from typing import Annotated, Any, Literal, NotRequired, cast, get_args

from pydantic import AfterValidator, Field, PlainValidator
from typing_extensions import TypedDict

from model_runtime.errors import InvalidRequest
from serve_app.accounting.retention import kept_since
from serve_app.accounting.store.usage_reads import Group, Selection, Total, midnight, next_month
from serve_app.accounting.usage import as_label, as_text
from serve_app.config.validation import wrong_value
from serve_app.http.context import RequestContext
from serve_app.http.errors import ApiError
from serve_app.http.query import Query
from serve_app.http.routing import Routes

routes = Routes()

_GROUPS: tuple[Group, ...] = get_args(Group)
_AMOUNTS = ("requests", "prompt_tokens", "cached_tokens", "output_tokens", "cost", "device_seconds")
# Where a spreadsheet would see a formula begin. Some also start a new cell at a semicolon or a tab.
_FORMULA = re.compile(r"""(^|[;\t\r\n])(?=[ "]*[-=+@\uff0d\uff1d\uff0b\uff20])|^(?=\s)""")


def _read_time(text: str, *, is_end: bool) -> datetime:
    """A month or a day stands for its first moment, or with `is_end` for the first one after it."""
    try:
        if re.fullmatch(r"\d{4}-\d\d", text):
            day = date.fromisoformat(f"{text}-01")
            moment = midnight(next_month(day) if is_end else day)
        elif re.fullmatch(r"\d{4}-\d\d-\d\d|\d{8}", text):
            moment = midnight(date.fromisoformat(text) + timedelta(days=is_end))
        elif re.fullmatch(r"\d+(\.\d+)?", text):
            moment = datetime.fromtimestamp(float(text), UTC)
        else:  # the + of an offset arrives as a space, unless it was escaped
            moment = datetime.fromisoformat(re.sub(r"(:[\d.]+) (?=[\d:]+$)", r"\1+", text))
            moment = moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
        if 1970 <= moment.year < 3000:
            return moment
    except (ValueError, OverflowError, OSError):
        pass
    raise wrong_value("a month such as 2027-01, a day such as 2027-01-31, or an ISO 8601 or Unix time", text)


def _read_groups(given: list[str]) -> list[Group]:
    names = [name for item in given for name in item.replace(",", " ").split()]
    for name in names:
        if name not in _GROUPS:
            raise wrong_value(f"some of {', '.join(_GROUPS)}", name)
    return cast(list[Group], list(dict.fromkeys(names)))


_Start = Annotated[datetime | None, PlainValidator(lambda v: _read_time(v, is_end=False) if v else None, str)]
_End = Annotated[datetime | None, PlainValidator(lambda v: _read_time(v, is_end=True) if v else None, str)]
_Name = Annotated[str | None, AfterValidator(as_label)]


class UsageQuery(Query):
    start: _Start = Field(None, alias="from", description="A month, day or time. By default, this month.")
    end: _End = Field(None, alias="to", description="A month or a day, which is included; or a time.")
    group_by: Annotated[list[Group], PlainValidator(_read_groups, list[str])] = Field(
        ["tenant"], description=f"Any of {', '.join(_GROUPS)}, separated by commas."
    )
    tenant: _Name = Field(None, description="Only this tenant. Any but the caller's own needs an admin.")
    model: _Name = Field(None, description="Only this model, by the name that reports give it.")
    format: Literal["json", "csv"] = "json"


class UsageRow(TypedDict):
    tenant: NotRequired[str]
    model: NotRequired[str]
    key: NotRequired[str | None]
    user: NotRequired[str | None]
    day: NotRequired[str]
    requests: int
    tokens: dict[Literal["prompt", "cached", "output"], int]
    cost: Annotated[str, Field(description="An exact decimal.")]
    device_seconds: float


UsageResponse = TypedDict("UsageResponse", {"from": str, "to": str, "data": list[UsageRow]})


@routes.query("/v1/usage", UsageQuery, UsageResponse, media_types=("text/csv",))
async def usage(context: RequestContext, query: UsageQuery) -> None:
    """Sum up requests, tokens, cost and device time: the caller's own, or for an admin everyone's."""
    caller = context.caller
    if not caller.admin and query.tenant not in (None, caller.tenant):
        message = "Only an admin's key may read another tenant's usage."
        raise ApiError(403, message, param="tenant", code="route_not_allowed", rejection="forbidden")
    start, end = _period(query, context.app.config.usage_retention_days)
    tenant = query.tenant if caller.admin else caller.tenant
    selection = Selection(start, end, tuple(query.group_by), tenant, query.model)
    totals = await context.app.usage_reports.read(context.database, selection, caller.tenant)
    context.response.headers["cache-control"] = "no-store"
    if query.format == "csv":
        content = await context.in_thread(partial(_as_csv, selection, totals))
        context.response.headers["content-disposition"] = 'attachment; filename="usage.csv"'
        await context.response.send(content, media_type="text/csv; charset=utf-8")
    else:
        await context.send_large(partial(_as_json, selection, totals))


def _period(query: UsageQuery, retention_days: int) -> tuple[datetime, datetime]:
    """By default it ends with this month, and begins with the month that it ends in."""
    end = query.end or midnight(next_month(datetime.now(UTC).date()))
    start = query.start or midnight((end - timedelta(microseconds=1)).date().replace(day=1))
    if query.end is None:
        end = max(start, end)
    if end < start:
        raise InvalidRequest("`to` must not be before `from`.", "to")
    for name, moment in (("from", start), ("to", end)):
        day_began = midnight(moment.date())
        if day_began < moment and (moment if name == "from" else day_began) < kept_since(retention_days):
            reason = f"single records are kept for {retention_days} days"
            raise InvalidRequest(f"`{name}` must be a whole day in UTC, since {reason}.", name)
    return start, end


def _as_json(selection: Selection, totals: list[Total]) -> dict[str, Any]:
    rows = [
        {
            **dict(zip(selection.groups, total.groups, strict=True)),
            "requests": total.requests,
            "tokens": {
                "prompt": total.prompt_tokens,
                "cached": total.cached_tokens,
                "output": total.output_tokens,
            },
            "cost": as_text(total.cost),
            "device_seconds": total.device_seconds,
        }
        for total in totals
    ]
    start, end = (moment.isoformat().replace("+00:00", "Z") for moment in (selection.start, selection.end))
    return {"from": start, "to": end, "data": rows}


def _as_csv(selection: Selection, totals: list[Total]) -> bytes:
    """An apostrophe goes before whatever a spreadsheet would run as a formula."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow((*selection.groups, *_AMOUNTS))
    for total in totals:
        names = (_FORMULA.sub(r"\g<0>'", name) if name else "" for name in total.groups)
        counts = (total.requests, total.prompt_tokens, total.cached_tokens, total.output_tokens)
        writer.writerow((*names, *counts, as_text(total.cost), f"{total.device_seconds:.6f}"))
    return text.getvalue().encode()
