//go:build cuda

package gpu

import (
	_ "embed"
	"fmt"
	"strings"
	"unsafe"

	"gorgonia.org/cu"
)

//go:embed kernels/kernels.ptx
var ptx string

const (
	blockThreads = 256
	warpThreads  = 32
	// A few times what a multiprocessor holds at once, so that blocks which end early leave no gap.
	blocksPerMultiprocessor = 32
)

type kernel struct {
	function cu.Function
	name     string
	arity    int
}

type kernels struct {
	module          cu.Module
	multiprocessors int

	gather, scatter, match, conversion, elementwise, reduce, matmul, discount kernel
}

// load compiles the PTX for the current context's GPU, and finds the kernels in it.
func (k *kernels) load() error {
	entries := map[string]*kernel{
		"gather": &k.gather, "scatter": &k.scatter, "match": &k.match, "conversion": &k.conversion,
		"map": &k.elementwise, "reduce": &k.reduce, "matmul": &k.matmul, "discount": &k.discount,
	}
	module, err := cu.LoadData(ptx)
	if err != nil {
		return err
	}
	k.module = module
	for name, entry := range entries {
		*entry = kernel{name: name, arity: arityOf(name)}
		if entry.function, err = module.Function(name); err != nil {
			return err
		}
	}
	return nil
}

// arityOf counts a kernel's parameters in the PTX.
func arityOf(name string) int {
	_, rest, _ := strings.Cut(ptx, ".entry "+name+"(")
	parameters, _, _ := strings.Cut(rest, ")")
	return strings.Count(parameters, ".param ")
}

// arguments is a launch's arguments in the form that gorgonia.org/cu takes, kept for reuse.
type arguments struct {
	values   []uint64
	pointers []unsafe.Pointer
}

// launch queues k with a thread for each piece of work, up to a limit for this GPU. Past that, each thread loops.
func (s *stream) launch(k kernel, pieces int, values ...uint64) error {
	if len(values) != k.arity { // the driver would read past the list
		panic(fmt.Sprintf("gpu: kernel %s takes %d arguments, not %d", k.name, k.arity, len(values)))
	}
	a := &s.arguments
	a.values, a.pointers = append(a.values[:0], values...), a.pointers[:0]
	for i := range a.values {
		a.pointers = append(a.pointers, unsafe.Pointer(&a.values[i]))
	}
	threads := min(roundUp(pieces, warpThreads), blockThreads)
	blocks := min(divideUp(pieces, threads), s.card.kernels.multiprocessors*blocksPerMultiprocessor)
	return s.queue("launching a kernel", func(handle cu.Stream) error {
		return k.function.Launch(blocks, 1, 1, threads, 1, 1, 0, handle, a.pointers)
	})
}
