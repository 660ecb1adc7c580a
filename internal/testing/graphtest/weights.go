package graphtest

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"slices"

	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/tensor"
)

// WeightsOf returns the definition of weights that are one tensor of so many bytes.
func WeightsOf(size int) string {
	return fmt.Sprintf(`{"tensors": [{"name": "x", "dtype": "uint8", "shape": [%d]}]}`, size)
}

// WeightsFile returns a version of WeightsOf(len(data)) as a safetensors file.
func WeightsFile(data []byte) []byte {
	return slices.Concat(tensor.EncodeSafetensors([]tensor.Tensor{Vector("x", tensor.Uint8, data)})...)
}

// TryPublish publishes a file to the weights "w", with a query that may be empty. It is safe for concurrent use.
func (r *Rig) TryPublish(query string, file io.Reader) (version int64, err error) {
	p, request, err := r.Prepare("variable/w/publish?"+query, "")
	if err != nil {
		return 0, err
	}
	result, err := p.Publish(context.Background(), request, file, nil)
	if err != nil {
		return 0, err
	}
	defer result.Release()
	err = result.Wait()
	return elem.View[int64](result.Outputs[0].Data)[0], err
}

// Publish gives the weights "w" their next version, and returns that.
func (r *Rig) Publish(data []byte) int64 {
	r.t.Helper()
	version, err := r.TryPublish("", bytes.NewReader(WeightsFile(data)))
	r.Check(err)
	return version
}

// TryFetch returns a version of the weights "w", and the bytes of its first tensor. It is safe for concurrent use.
func (r *Rig) TryFetch(query string) (version int64, data []byte, err error) {
	version, tensors, err := r.TryFetchAll(query)
	if err != nil {
		return 0, nil, err
	}
	return version, tensors[0].Data, nil
}

// TryFetchAll is TryFetch for all the tensors, in the order of their data.
func (r *Rig) TryFetchAll(query string) (version int64, tensors []tensor.Tensor, err error) {
	p, request, err := r.Prepare("variable/w/fetch?"+query, "")
	if err != nil {
		return 0, nil, err
	}
	result, pinned, err := p.Fetch(context.Background(), request, nil)
	if err != nil {
		return 0, nil, err
	}
	defer pinned.Release()
	result.Release()
	file := bytes.NewBuffer(make([]byte, 0, pinned.FileSize()))
	if err := pinned.Send(file); err != nil {
		return 0, nil, err
	}
	tensors, err = tensor.Decoder{}.Safetensors(file.Bytes())
	return pinned.Version(), tensors, err
}

// ExpectWeights checks the version and the bytes of the weights "w".
func (r *Rig) ExpectWeights(version int64, data []byte) {
	r.t.Helper()
	gotVersion, got, err := r.TryFetch("")
	if r.Check(err); gotVersion != version || !bytes.Equal(got, data) {
		r.t.Fatalf("the weights are at version %d, want %d; their bytes are the right ones: %t", gotVersion, version, bytes.Equal(got, data))
	}
}
