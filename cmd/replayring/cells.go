package main

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/replayring/replayring/tensor"
)

const (
	valuesShown     = 6
	charactersShown = 48
	windowRowsShown = 2 // of a ragged field
)

// cellsOf returns a function that shows one draw of one of a batch's tensors.
func cellsOf(batch []tensor.Tensor, t tensor.Tensor, form tensor.Form) (func(draw int) string, error) {
	if form.Axis == "" {
		return func(draw int) string { return plainCell(t, draw) }, nil
	}
	field, err := tensor.FindRagged(batch, t.Name, form.Axis)
	return func(draw int) string { return raggedCell(field, form.IsString, draw) }, err
}

// plainCell shows one row of a tensor. A scalar is the same for every row.
func plainCell(t tensor.Tensor, row int) string {
	if len(t.Shape) > 0 {
		if row >= t.Shape[0] {
			return ""
		}
		width := len(t.Data) / t.Shape[0]
		t.Shape, t.Data = t.Shape[1:], t.Data[row*width:][:width]
	}
	return valueText(t)
}

// raggedCell shows the value of one row, or those of the first rows of a window.
func raggedCell(field tensor.Ragged, isString bool, draw int) string {
	text := func(row int) string {
		if isString {
			return quoted(string(field.Row(row).Data))
		}
		return valueText(field.Row(row))
	}
	if len(field.Lengths.Shape) == 1 {
		return text(draw)
	}
	var rows []string
	length := field.Len() / field.Lengths.Shape[0]
	for i := range min(length, windowRowsShown) {
		rows = append(rows, text(draw*length+i))
	}
	if length > windowRowsShown {
		return fmt.Sprintf("[%s,...] of %d rows", strings.Join(rows, ","), length)
	}
	return "[" + strings.Join(rows, ",") + "]"
}

// valueText shows a tensor, or its first values and its shape.
func valueText(t tensor.Tensor) string {
	shape, values := t.Shape, len(t.Data)/t.DType.Size()
	if values > valuesShown {
		t.Shape, t.Data = []int{valuesShown}, t.Data[:valuesShown*t.DType.Size()]
	}
	var text strings.Builder
	t.Name = ""
	_ = tensor.WriteJSON(&text, []tensor.Tensor{t}) // a Builder cannot fail
	_, cell, _ := strings.Cut(strings.TrimRight(text.String(), "}\n"), ":")
	if cell = strings.ReplaceAll(cell, `"`, ""); values > valuesShown {
		return fmt.Sprintf("%s,...] of %v", strings.TrimSuffix(cell, "]"), shape)
	}
	return cell
}

// quoted shows a user's string, or its start and its size. Quotes and whatever is not visible are escaped.
func quoted(text string) string {
	start := fmt.Sprintf("%.*s", charactersShown, text)
	if len(start) == len(text) {
		return strconv.QuoteToGraphic(text)
	}
	return fmt.Sprintf("%s... of %s bytes", strconv.QuoteToGraphic(start), whole(len(text)))
}
