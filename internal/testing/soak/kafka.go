package main

import (
	"bytes"
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"sync/atomic"

	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/replayring/replayring/tensor"
)

// broker is a fake Kafka in this process, with a producer. The server reaches it through a proxy.
type broker struct {
	cluster       *kfake.Cluster
	producer      *kgo.Client
	proxy         *proxy
	rows, repeats atomic.Int64
}

// proxiedListener is a listener that advertises its proxy's address.
type proxiedListener struct {
	net.Listener
	proxy *proxy
}

func (l proxiedListener) Addr() net.Addr { return l.proxy.Addr() }

func newBroker(p *proxy) (*broker, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	direct := listener.Addr().String()
	p.target.Store(&direct)
	b := &broker{proxy: p}
	// Retention bounds this process's memory. It keeps far more than the server can lag by, since writers pause for it.
	b.cluster, err = kfake.NewCluster(kfake.NumBrokers(1), kfake.SeedTopics(4, topic),
		kfake.BrokerConfigs(map[string]string{"log.retention.bytes": fmt.Sprint(32 << 20)}),
		kfake.ListenFn(func(string, string) (net.Listener, error) { return proxiedListener{listener, p}, nil }))
	if err != nil {
		return nil, err
	}
	b.producer, err = kgo.NewClient(kgo.SeedBrokers(direct), kgo.DefaultProduceTopic(topic), kgo.DisableClientMetrics(),
		kgo.Dialer(func(ctx context.Context, network, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, network, direct)
		}))
	return b, err
}

func (b *broker) close() {
	b.producer.Close()
	b.cluster.Close()
}

// produce delivers records in both formats, and sends some twice.
func (b *broker) produce(random *rand.Rand) delivery {
	return func(ctx context.Context, c *caller, keys []key) error {
		format, value := "json", new(bytes.Buffer)
		if random.IntN(4) > 0 {
			format = "safetensors"
			value.Write(slices.Concat(tensor.EncodeSafetensors(replayRows(keys))...))
		} else if err := tensor.WriteJSON(value, replayRows(keys)); err != nil {
			return err
		}
		c.seq++
		record := kgo.Record{Key: []byte(c.name), Value: value.Bytes(), Headers: []kgo.RecordHeader{
			{Key: "content-type", Value: []byte(format)},
			{Key: "writer", Value: []byte(c.name)},
			{Key: "seq", Value: fmt.Append(nil, c.seq)},
		}}
		records := []*kgo.Record{new(record)}
		if random.IntN(20) == 0 {
			records = append(records, new(record))
			b.repeats.Add(1)
		}
		b.rows.Add(int64(len(keys)))
		return b.producer.ProduceSync(ctx, records...).FirstErr()
	}
}
