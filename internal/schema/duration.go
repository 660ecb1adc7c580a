package schema

import (
	"fmt"
	"strings"
	"time"

	"github.com/replayring/replayring/internal/fault"
)

// Duration is a time of a definition, such as "60s". It is 0 if it is left out.
type Duration time.Duration

const shortestDuration, longestDuration = time.Millisecond, 10_000 * time.Hour

// MarshalText writes equal durations alike, and as people do: "60s" and "20m".
func (d Duration) MarshalText() ([]byte, error) {
	span := time.Duration(d)
	switch {
	case span%time.Hour == 0:
		return fmt.Appendf(nil, "%dh", span/time.Hour), nil
	case span%time.Minute == 0 && span > time.Minute:
		return fmt.Appendf(nil, "%dm", span/time.Minute), nil
	case span%time.Second == 0:
		return fmt.Appendf(nil, "%ds", span/time.Second), nil
	}
	return []byte(span.String()), nil
}

// UnmarshalText reads a duration with its unit.
func (d *Duration) UnmarshalText(text []byte) error {
	span, err := time.ParseDuration(strings.TrimSpace(string(text)))
	if *d = Duration(span); err != nil || span < shortestDuration || span > longestDuration {
		return fault.Invalid.Errorf(`got %.40q, want a duration with its unit, such as "60s" or "20m", from 1ms to 10000h`, text)
	}
	return nil
}
