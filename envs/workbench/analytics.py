"""WorkBench's website analytics."""

from collections.abc import Callable
from statistics import fmean
from typing import Literal

from reflectgym.envs.workbench.office import Office, Row, between, day, page_of
from reflectgym.tools.tool import ToolResult

Plotted = Literal[
    "total_visits",
    "session_duration_seconds",
    "user_engaged",
    "visits_direct",
    "visits_referral",
    "visits_search_engine",
    "visits_social_media",
]


def analytics_get_visitor_information_by_id(office: Office, visitor_id: str) -> str:
    """List one visitor's visits to the website."""
    visits = [visit for visit in office.records.visits if visit["visitor_id"] == visitor_id]
    return page_of(visits, 1, len(visits) + 1)


def analytics_create_plot(
    office: Office,
    time_min: str,
    time_max: str,
    value_to_plot: Plotted,
    plot_type: Literal["bar", "line", "scatter", "histogram"],
) -> ToolResult:
    """Make a chart of one website metric between two dates, YYYY-MM-DD."""
    return office.plot(f"plots/{day(time_min)}_{day(time_max)}_{value_to_plot}_{plot_type}.png")


def analytics_total_visits_count(office: Office, time_min: str = "", time_max: str = "") -> str:
    """Count the total visits on each day between two dates, YYYY-MM-DD."""
    return _daily(office, time_min, time_max, len)


def analytics_engaged_users_count(office: Office, time_min: str = "", time_max: str = "") -> str:
    """Count the engaged users on each day between two dates, YYYY-MM-DD."""
    return _daily(office, time_min, time_max, lambda visits: sum(v["user_engaged"] == "True" for v in visits))


def analytics_traffic_source_count(
    office: Office,
    time_min: str = "",
    time_max: str = "",
    traffic_source: Literal["", "direct", "referral", "search engine", "social media"] = "",
) -> str:
    """Count the visits from a traffic source on each day between two dates, YYYY-MM-DD."""
    return _daily(
        office,
        time_min,
        time_max,
        lambda visits: sum(traffic_source in ("", v["traffic_source"]) for v in visits),
    )


def analytics_get_average_session_duration(office: Office, time_min: str = "", time_max: str = "") -> str:
    """Give the average session duration, in seconds, on each day between two dates, YYYY-MM-DD."""
    return _daily(
        office, time_min, time_max, lambda visits: fmean(float(v["session_duration_seconds"]) for v in visits)
    )


def _daily(office: Office, first: str, last: str, measure: Callable[[list[Row]], float]) -> str:
    days: dict[str, list[Row]] = {}
    for visit in between(office.records.visits, "date_of_visit", first, last):
        days.setdefault(visit["date_of_visit"], []).append(visit)
    return "\n".join(f"{date}: {measure(days[date]):g}" for date in sorted(days)) or "No results."
