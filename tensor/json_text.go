package tensor

import (
	"bytes"
	"encoding/binary"
	"unicode/utf16"
	"unicode/utf8"
)

// asUTF8 returns a body without its byte order mark, and converts it if the mark says UTF-16.
// What is not valid UTF-16 becomes invalid UTF-8, which the tokenizer refuses. golang.org/x/text would put U+FFFD in a user's string.
func asUTF8(body []byte) []byte {
	var order binary.ByteOrder
	switch string(body[:min(2, len(body))]) {
	case "\xff\xfe":
		order = binary.LittleEndian
	case "\xfe\xff":
		order = binary.BigEndian
	default:
		return bytes.TrimPrefix(body, []byte("\ufeff"))
	}
	const invalid = 0xff
	text := make([]byte, 0, len(body)/2)
	for body = body[2:]; len(body) >= 2; body = body[2:] {
		r := rune(order.Uint16(body))
		if utf16.IsSurrogate(r) {
			if len(body) >= 4 {
				r = utf16.DecodeRune(r, rune(order.Uint16(body[2:])))
			}
			if r <= 0xffff { // not a pair
				text = append(text, invalid)
				continue
			}
			body = body[2:]
		}
		text = utf8.AppendRune(text, r)
	}
	if len(body) > 0 {
		text = append(text, invalid)
	}
	return text
}
