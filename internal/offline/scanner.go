package offline

import (
	"context"
	"errors"
	"maps"
	"slices"

	"github.com/replayring/replayring/client"
	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/tensor"
)

// scanner reads a table in pages of about chunkBytes, which it halves for as long as the server finds a reply too large.
// Where rows differ in size, it reads their lengths ahead of their values.
type scanner struct {
	server  *client.Client
	table   client.Description
	columns []column // of the fields
	gaps    bool     // whether the table has any
	budget  int      // bytes in a page

	width int            // of a row's fields that are not ragged
	steps map[string]int // the width of a step, by the name of its axis's lengths
	ids   []int64        // of the rows whose lengths have been read ahead
	sizes []int          // their bytes
}

func newScanner(server *client.Client, table client.Description, definition *schema.Table) *scanner {
	s := &scanner{server: server, table: table, gaps: definition.Episodes != nil, budget: chunkBytes, width: 1, steps: map[string]int{}}
	for name, field := range definition.Fields {
		c := column{name: name, Spec: field.Spec, axis: field.Ragged}
		if s.columns = append(s.columns, c); c.axis == "" {
			s.width += c.width()
		} else {
			s.width += tensor.Int64.Size()
			s.steps[tensor.LengthName(c.axis)] += c.width()
		}
	}
	return s
}

// page returns the first rows from an id on, with their ids. It returns none only if there are none, or if most is 0.
func (s *scanner) page(ctx context.Context, from int64, most int) (client.Batch, []int64, error) {
	rows, size, err := s.fit(ctx, from, most)
	if err != nil {
		return client.Batch{}, nil, err
	}
	batch, ids, err := s.scan(ctx, from, rows, client.Param("gaps", s.gaps))
	if errors.Is(err, client.TooLarge) && rows > 1 {
		s.budget = size / 2
		return s.page(ctx, from, most)
	}
	return batch, ids, err
}

// fit returns how many rows from an id on make a page, and their bytes.
func (s *scanner) fit(ctx context.Context, from int64, most int) (rows, size int, err error) {
	most = min(most, max(1, s.budget/s.width))
	if len(s.steps) == 0 || most == 0 {
		return most, most * s.width, nil
	}
	passed, _ := slices.BinarySearch(s.ids, from)
	if s.ids, s.sizes = s.ids[passed:], s.sizes[passed:]; len(s.ids) == 0 {
		if err := s.readAhead(ctx, from, most); err != nil {
			return 0, 0, err
		}
	}
	for ; rows < min(most, len(s.sizes)) && (rows == 0 || size+s.sizes[rows] <= s.budget); rows++ {
		size += s.sizes[rows]
	}
	return rows, size, nil
}

func (s *scanner) readAhead(ctx context.Context, from int64, most int) error {
	batch, ids, err := s.scan(ctx, from, most, client.Param("fields", slices.Collect(maps.Keys(s.steps))))
	if errors.Is(err, client.TooLarge) && most > 1 {
		return s.readAhead(ctx, from, most/2)
	}
	s.ids, s.sizes = ids, slices.Repeat([]int{s.width}, len(ids))
	for name, width := range s.steps {
		for i, length := range valuesOf[int64](batch.Tensors, name) {
			s.sizes[i] += int(length) * width
		}
	}
	return err
}

// oldest returns the id of the table's oldest row, or no id if it is empty.
func (s *scanner) oldest(ctx context.Context) ([]int64, error) {
	_, ids, err := s.scan(ctx, 0, 1, client.Param("fields", []string{}))
	return ids, err
}

func (s *scanner) scan(ctx context.Context, from int64, rows int, option client.Option) (client.Batch, []int64, error) {
	batch, err := s.server.Scan(ctx, s.table.Name, client.Param("from", from), client.Param("n", rows), client.Param("epoch", s.table.Epoch), option)
	if err != nil {
		return batch, nil, err
	}
	ids, err := client.Values[int64](batch, "_id")
	return batch, ids, err
}
