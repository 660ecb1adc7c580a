package graph

import (
	"errors"
	"io"

	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

// Decoder returns one for the program's inputs, with no limits set.
func (p *Program) Decoder() tensor.Decoder {
	return tensor.Decoder{DTypeOf: p.Input, DefaultOf: p.Default, FormOf: p.Form}
}

// Form says how JSON holds an input or an output. Only tables' routes nest ragged rows: a graph has their values end to end.
func (p *Program) Form(name string) tensor.Form {
	t, isTable := p.of.resource.(*buffer.Table)
	if !isTable && p.mix == nil {
		return tensor.Form{}
	}
	i, found := p.outputIndex()[name] // a table's outputs are its columns
	switch {
	case !found:
		return tensor.Form{}
	case p.mix != nil:
		return p.mix.form(i)
	}
	return formOf(t, i, p.isAppend)
}

func formOf(t *buffer.Table, column int, inAppend bool) tensor.Form {
	c := &t.Columns()[column]
	form := tensor.Form{IsString: c.IsString, Late: c.Late && inAppend, Shape: c.Shape}
	if c.IsRagged() {
		form.Axis = c.Axis
	}
	return form
}

// WriteJSON writes the outputs as the reply to a request that accepts JSON.
func (r *Result) WriteJSON(w io.Writer) error {
	return tensor.WriteRaggedJSON(w, r.Outputs, r.Program().Form)
}

// These are more than the JSON of any number with its comma, of any byte of a string, and of an empty list or string with its comma.
const (
	longestElement = 32
	longestEscape  = len(`\u0000`)
	longestEmpty   = len(`[],`)
)

// checkText refuses outputs whose JSON would pass the limit on a reply. It measures only those that might.
func (r *run) checkText() error {
	limit := r.program.replyBytes()
	if !r.asJSON || r.program.mostText(r.result.Outputs) <= float64(limit) {
		return nil
	}
	if err := r.work.Wait(); err != nil {
		return err
	}
	left := allowance(limit)
	err := tensor.WriteRaggedJSON(&left, r.result.Outputs, r.program.Form)
	if errors.Is(err, fault.TooLarge) {
		return fault.TooLarge.Errorf("the reply would take more than the limit of %d bytes as JSON; ask for less, or accept application/x-safetensors", limit)
	}
	return err
}

// mostText bounds the bytes of some outputs' JSON by their sizes alone, since their data may not have arrived.
func (p *Program) mostText(outputs []tensor.Tensor) float64 {
	most := float64(len("{}\n"))
	for _, t := range outputs {
		most += float64(len(t.Name) + len(`"":,`))
		form := p.Form(t.Name)
		if form.IsString {
			most += float64(longestEscape) * float64(len(t.Data))
		} else {
			most += mostNested(t.Shape, longestElement)
		}
		if form.Axis == "" {
			continue
		}
		name := tensor.LengthName(form.Axis)
		for _, lengths := range outputs {
			if lengths.Name == name {
				most += mostNested(lengths.Shape, longestEmpty)
			}
		}
	}
	return most
}

// mostNested bounds the text of nested arrays whose items each take so many bytes.
func mostNested(shape []int, item int) float64 {
	text := float64(item + longestEmpty*len(shape))
	for _, length := range shape {
		text *= float64(max(length, 1)) // an empty axis still has its brackets
	}
	return text
}

// allowance is a writer that takes so many bytes, and keeps none.
type allowance int

func (a *allowance) Write(p []byte) (int, error) {
	if *a -= allowance(len(p)); *a < 0 {
		return 0, fault.TooLarge
	}
	return len(p), nil
}
