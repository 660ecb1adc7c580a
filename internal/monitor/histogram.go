package monitor

import (
	"math"
	"slices"
)

const bins = 24

// Histogram counts values: Counts[i] of them are at least Edges[i], and below the next edge.
type Histogram struct {
	Edges  []float64 `json:"edges"`
	Counts []int     `json:"counts"`
}

// evenHistogram uses bins of equal, integer width. They cover the values, and at least the range from 0 to span.
func evenHistogram(values []float64, span int64) *Histogram {
	if len(values) == 0 {
		return count(nil, nil)
	}
	top := max(float64(span), slices.Max(values)+1)
	width, edges := math.Ceil(top/bins), []float64{0}
	for edge := width; edge < top+width; edge += width {
		edges = append(edges, edge)
	}
	return count(values, edges)
}

// logHistogram uses bins of equal width on a log scale. Any zeros get a first bin of their own.
func logHistogram(values []float64) *Histogram {
	if len(values) == 0 {
		return count(nil, nil)
	}
	positive := slices.DeleteFunc(slices.Clone(values), func(v float64) bool { return v == 0 })
	if len(positive) == 0 {
		return count(values, []float64{0, 1})
	}
	var edges []float64
	if len(positive) < len(values) {
		edges = append(edges, 0)
	}
	low := slices.Min(positive)
	high := max(slices.Max(positive), 2*low)
	for i := range bins {
		edges = append(edges, low*math.Pow(high/low, float64(i)/bins))
	}
	return count(values, append(edges, math.Nextafter(high, math.Inf(1))))
}

// count sorts values into bins. Each must be at least the first edge, and below the last.
func count(values, edges []float64) *Histogram {
	h := &Histogram{Edges: append([]float64{}, edges...), Counts: make([]int, max(len(edges)-1, 0))}
	for _, v := range values {
		i, onEdge := slices.BinarySearch(edges, v)
		if !onEdge {
			i--
		}
		h.Counts[i]++
	}
	return h
}
