"""Counts, statuses and other cells as gateways and spreadsheets spell them. Each is a macro in SQL."""

from __future__ import annotations

_GROUPED = "|".join(
    rf"[1-9]\d{{0,2}}({mark}\d{{2,3}}){{0,2}}{mark}\d{{3}}" for mark in (",", r"\.", r"[''\x{2019}_\pZ]")
)
_AROUND = r"""[''"=+\s\pZ\p{Cf}]*"""
_BLANK = r"(?i)[\s\pZ]*(\p{Pd}{0,2}|null|none|nil|nan|#?n/a|na|\\n|<na>)[\s\pZ]*"
_ANSWERED = (
    "ok|success|successful|succeeded|completed?|done|stop|length|tool_calls|end_turn|max_tokens|answered|true|yes|1"
)
_REFUSED = "error|errored|failure|failed|fail|refused|rejected|denied|blocked|bad request|false|no"
_CUT_SHORT = "abort|aborted|cancell?ed|disconnected|timeout"
TOTAL = r"(?i)(^|\s)(grand ?|sub-?)?(totals?|sum|summe|gesamt|average)(\s|:|$)"  # the label of such a row

MACROS = rf"""
create macro filled(cell) as case when not regexp_full_match(cell::varchar, '{_BLANK}') then trim(cell::varchar) end;

-- Null for a blank, and -1 for anything but a whole number. 700.000 is seven hundred thousand.
create macro whole(number) as case when number = floor(number) and number <= 1e12 then number::bigint else -1 end;
create macro count_of(cell) as case
    when regexp_full_match(cell, '\d{{1,12}}') then cell::bigint
    when regexp_full_match(cell, '(?i){_AROUND}({_GROUPED}|\d{{1,12}})([.,]00?)?( ?tokens)?{_AROUND}')
        then regexp_replace(cell, '[.,]00?\D*$|\D', '', 'g')::bigint
    when regexp_full_match(cell, ' *\d+[.,]?\d*([eE]\+?\d\d?)? *') then whole(replace(cell, ',', '.')::double)
    when not regexp_full_match(cell, '{_BLANK}') then -1 end;

-- What a status says that the client got. It may be an HTTP code or a word; 499 is a hang-up.
create macro says(status, codes, words) as regexp_full_match(
    status, '(?is){_AROUND}((http\S* )?(' || codes || ')(\D.*)?|' || words || '){_AROUND}');
create macro answered(status) as says(status, '2\d\d|2xx', '{_ANSWERED}');
create macro outcome_of(status, output) as case
    when answered(status) then 'answered'
    when says(status, '499', '{_CUT_SHORT}') then if(output = 0, 'refused', 'cut short')
    when says(status, '[345](\d\d|xx)', '{_REFUSED}') then if(output > 0, 'cut short', 'refused')
    else if(output > 0, 'answered', 'unknown') end;

-- For --where. Letter case and the coding of accents do not count, 2.0 is 2, and every blank is the same.
create macro comparable(cell) as coalesce(regexp_replace(nfc_normalize(lower(filled(cell))), '^(\d+)\.0$', '\1'), '');

create macro shown(cell) as if(length(cell) > 256, cell[:256] || '...', nullif(trim(cell), ''));
"""
